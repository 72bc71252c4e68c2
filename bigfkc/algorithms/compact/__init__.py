"""Compact clusters in the full space: more than a graph can trace, or of equal size."""
