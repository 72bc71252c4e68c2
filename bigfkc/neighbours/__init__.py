"""Nearest-neighbour search, and the k-means that is built on it.

Every index is a `Search`: `Neighbours` is exact and prunes, `Lists` compares a row with every point, and an
`InvertedFile` is approximate. Points and rows are float32, C-ordered and framed (see `Centring`).
"""

from collections.abc import Callable

from bigfkc.values import Array

# `search(rows, k)` returns the numbers (int32) and squared distances of each row's k nearest points.
# Both have shape (n_rows, k), with the nearest first.
Search = Callable[[Array, int], tuple[Array, Array]]
