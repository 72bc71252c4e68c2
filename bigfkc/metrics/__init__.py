"""Validity indices."""
