import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from bigfkc.neighbours.codebook import Codebook
from bigfkc.stages import Stages


@pytest.mark.parametrize(("k", "width"), [(3, 2), (70, 37), (3000, 3)])
@pytest.mark.parametrize("offset", [0, 0.05])
def test_the_cheapest_centres_are_those_of_a_full_search(k, width, offset):
    rng = np.random.default_rng(0)
    centres, rows = (rng.random((n, width), np.float32) for n in (k, 500))
    codebook = Codebook.from_centres(centres, rng, Stages())
    codebook = codebook.with_offsets(offset * rng.random(k)) if offset else codebook
    listed, d2 = codebook.find_nearest(rows)
    full = cdist(rows, centres, "sqeuclidean")
    assert_allclose(d2, np.take_along_axis(full, listed, axis=1), rtol=1e-4)
    assert (listed[:, :3] == np.argsort(full + codebook.offsets)[:, :3]).mean() > 0.99


def test_a_row_lists_distinct_centres_even_if_its_lists_hold_too_few():
    rng = np.random.default_rng(0)
    centres = rng.random((1200, 2), np.float32)
    listed = Codebook.from_centres(centres, rng, Stages()).with_probes(1).find_nearest(centres[:50], 200)[0]
    assert all(len(set(row)) == 200 and row[0] == i for i, row in enumerate(listed.tolist()))
