"""Cores that obey hints."""
