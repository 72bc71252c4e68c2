"""The default: kernel fuzzy c-means on the consensus of several graph clusterings. Start at `fitting`."""
