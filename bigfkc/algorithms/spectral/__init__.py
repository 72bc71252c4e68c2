"""Fuzzy spectral clustering."""
