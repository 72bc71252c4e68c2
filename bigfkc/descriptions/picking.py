"""A pass over the result's own arrays that counts the clusters and picks their examples and their sample."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bigfkc.descriptions.levels import Levels
from bigfkc.descriptions.passes import Passes
from bigfkc.descriptions.smallest import Smallest, uniform_draws
from bigfkc.runtime.executor import check_stopped
from bigfkc.storage.blocks import Blocks, Box
from bigfkc.storage.formats.arrays.stored import StoredArray
from bigfkc.storage.retry import retried
from bigfkc.storage.source import Source
from bigfkc.values import Array

KINDS = ("typical", "borderline", "outlying")
EXAMPLES = 5
_TILE_VALUES = 2**19
_SAMPLE = (0, "sample")

Purpose = tuple[int, str]  # a level and a kind of example
Evaluate = Callable[[Array], tuple[Array, Array]]  # from rows to their squared distances and memberships


@dataclass(frozen=True, eq=False)
class Picks:
    sizes: Array  # of the finest partition's clusters
    sample: Smallest  # by those clusters
    examples: dict[Purpose, Smallest]


@dataclass(frozen=True, eq=False)
class Picker:
    """Sent to the workers. `evaluate` stands in for memberships or outlier scores that were not stored."""

    arrays: dict[str, StoredArray]
    levels: Levels
    sampled: int  # rows of each cluster
    evaluate: Evaluate | None = None

    def picks(self, passes: Passes, blocks: Blocks, source: Source | None) -> Picks:
        purposes = [_SAMPLE, *((level, kind) for level in self.levels.tables for kind in KINDS)]
        kept = {purpose: Smallest(self._most(purpose)) for purpose in purposes}
        sizes = np.zeros(self.levels.finest, np.int64)

        def shared() -> tuple[Picker, dict[Purpose, Array]]:
            return self, {purpose: part.bounds(self.levels.finest) for purpose, part in kept.items()}

        passes.progress.begin("picking rows", len(blocks))
        items = ((box, source and source.part(box)) for box in blocks)
        for wave in passes.waves(_pick, shared, items):
            sizes += sum(counts for counts, _ in wave)
            for purpose in purposes:
                kept[purpose] = kept[purpose].merge(
                    *(parts[purpose] for _, parts in wave if purpose in parts)
                )
            passes.progress.advance(len(wave))
        return Picks(sizes, kept.pop(_SAMPLE), kept)

    def block(
        self, box: Box, source: Source | None, bounds: dict[Purpose, Array]
    ) -> tuple[Array, dict[Purpose, Smallest]]:
        clusters = self.levels.clusters(self._read(self.levels.array, box))
        usable = np.flatnonzero(clusters >= 0)
        if not len(usable):
            return np.zeros(self.levels.finest, np.int64), {}
        clusters, rows = clusters[usable], box.row_numbers(self.arrays["labels"].shape)[usable]
        draws, found = uniform_draws(rows), {}

        def keep(purpose: Purpose, labels: Array, keys: Array) -> None:
            may = keys <= bounds[purpose][labels]
            found[purpose] = Smallest.of(self._most(purpose), labels[may], keys[may], rows[may])

        keep(_SAMPLE, clusters, draws)
        u, owners, remoteness = self._outputs(box, usable, source)
        ties = 1e-12 * draws  # many rows may be equally sure, and the first of a file are not a fair choice
        for level in self.levels.tables:
            labels = self.levels.parents(level)[clusters]
            if remoteness is not None:
                keep((level, "outlying"), labels, ties - remoteness)
            if u is not None:
                certainty = _certainty(u, owners, self.levels.parents_of_own(level), labels)
                scores = remoteness if "outlier_scores" in self.arrays else 0
                # A row far from all the data is sure of no cluster either, but it lies on no border.
                keep((level, "borderline"), labels, certainty + ties + (np.asarray(scores) > 0.99))
                keep((level, "typical"), labels, ties + 0.25 * np.asarray(scores) - certainty)
        return np.bincount(clusters, minlength=self.levels.finest), found

    def _most(self, purpose: Purpose) -> int:
        return self.sampled if purpose == _SAMPLE else EXAMPLES

    def _read(self, name: str, box: Box) -> Array:
        return read_rows(self.arrays[name], box)

    def _outputs(self, box: Box, usable: Array, source: Source | None) -> list[Array | None]:
        """Memberships, the clusters that they belong to if only some are kept, and how far out rows lie."""
        names = ("memberships", "membership_clusters", "outlier_scores")
        whole = slice(None) if len(usable) == box.size else usable
        u, owners, scores = (self._read(n, box)[whole] if n in self.arrays else None for n in names)
        if source is None or self.evaluate is None:
            return [u, owners, scores]
        values, tops, nearest, distances = retried(source.read)(box).values, [], [], []
        step = max(1, _TILE_VALUES // max(min(values.shape[1], 2048), len(self.levels.own)))
        for first in range(0, len(usable), step):
            check_stopped()
            d2, shares = self.evaluate(values[usable[first : first + step]])
            nearest.append(shares.argmax(axis=1)[:, None])
            tops.append(shares.max(axis=1, keepdims=True))
            distances.append(np.take_along_axis(d2, nearest[-1], axis=1)[:, 0])
        if u is None:
            u, owners = np.concatenate(tops), np.concatenate(nearest)
        return [
            u,
            owners,
            np.log(np.concatenate(distances) + np.float64(1e-300)) if scores is None else scores,
        ]


def read_rows(array: StoredArray, box: Box) -> Array:
    """A box of a per-row array, with the grid made flat."""
    trailing = array.shape[len(box.shape) :]
    return retried(array.read)((*box.slices, *(slice(0, n) for n in trailing))).reshape(box.size, *trailing)


def _certainty(u: Array, owners: Array | None, parents: Array | None, labels: Array) -> Array:
    """A row's membership of its cluster, which for a union of clusters is the sum of theirs."""
    if parents is None:
        return u.max(axis=1).astype(np.float64)
    inside = (parents if owners is None else parents[owners]) == labels[:, None]
    return u.sum(axis=1, where=inside, dtype=np.float64)


def _pick(
    shared: tuple[Picker, dict[Purpose, Array]], item: tuple[Box, Source | None]
) -> tuple[Array, dict[Purpose, Smallest]]:
    return shared[0].block(*item, shared[1])
