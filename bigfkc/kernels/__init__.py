"""Kernels, and cluster centres in their feature spaces."""
