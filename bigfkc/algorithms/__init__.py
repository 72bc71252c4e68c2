"""The cores, which cluster points in memory. Most of them run their equations in one shared loop."""
