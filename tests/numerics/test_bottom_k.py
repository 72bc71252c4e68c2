import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bigfkc.numerics.bottom_k import BottomK, allocate_quotas


def test_shares_are_equal_as_far_as_the_sizes_allow():
    sizes = np.array([500, 0, 4, 20])
    assert [allocate_quotas(sizes, n).tolist() for n in (2, 31, 100, 999)] == [
        [1, 0, 0, 1],
        [14, 0, 4, 13],
        [76, 0, 4, 20],
        sizes.tolist(),
    ]


@pytest.mark.parametrize("quotas", [[5, 0, 400], [2, 1, 3]])
def test_the_lowest_keys_of_each_group_do_not_depend_on_how_rows_are_split(rng, quotas):
    groups, keys, quotas = rng.integers(3, size=900), rng.integers(90, size=900) / 90, np.array(quotas)
    ranked = np.argsort(keys, kind="stable")
    expected = [ranked[groups[ranked] == group][:quota] for group, quota in enumerate(quotas)]

    blocks = [(groups[rows], keys[rows], rows) for rows in np.array_split(rng.permutation(900), 5)]
    parts = [BottomK.from_rows(quotas, *block) for block in blocks]
    merged = parts[3].merge(parts[0]).merge(parts[4].merge(parts[1], parts[2]))
    for sample in (merged, BottomK.from_blocks(quotas, blocks)):
        assert_array_equal(sample.rows, np.concatenate(expected))
        assert sample.bounds[0] == keys[expected[0][-1]]
