"""Choosing the reader for an input."""

from typing import Any

from bigfkc.storage.source import Selection, Source


def open_source(data: Any, selection: Selection | None = None, *, weights: Any = None) -> Source:
    """Open a path, a URL, or an object in memory. `weights` gives row weights as an array, not by name."""
    raise NotImplementedError
