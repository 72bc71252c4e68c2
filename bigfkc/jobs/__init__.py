"""Whole runs, from an input to a result store."""
