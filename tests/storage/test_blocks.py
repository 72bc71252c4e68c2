import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from bigfkc.storage.blocks import Blocks


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 15)), min_size=1, max_size=3), st.integers(1, 200)
)
def test_blocks_cover_each_row_once_within_the_limit(axes, most):
    grid, chunks = zip(*axes, strict=True)
    blocks = Blocks.from_chunks(grid, chunks, most)
    numbers = [box.row_numbers(grid) for box in blocks]
    assert blocks.rows <= most
    assert sorted(np.concatenate(numbers)) == list(range(np.prod(grid)))
    assert all((blocks.find_blocks(part) == index).all() for index, part in enumerate(numbers))


def test_blocks_are_whole_chunks_where_those_fit():
    assert Blocks.from_chunks((10_000,), (777,), 5000).shape == (4662,)
    assert Blocks.from_chunks((5000, 5000), (512, 512), 2**19).shape == (512, 1024)
