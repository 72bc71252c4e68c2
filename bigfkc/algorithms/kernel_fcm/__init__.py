"""Kernel fuzzy c-means, with centres in kernel space or in the input space."""
