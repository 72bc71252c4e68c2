"""Compiled loops and array helpers, which know nothing of sources, options or results."""
