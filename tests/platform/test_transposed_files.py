"""Reading files with some of their ranges reordered."""

import mmap

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tightfit.platform.arena import ALIGNMENT
from tightfit.platform.files import Extent, LocalFiles, ReadPriority
from tightfit.platform.transposed_files import TransposedFiles, Transposition
from tightfit.sizes import round_up

RANGES = st.tuples(
    st.integers(0, 5000),  # the gap before it
    st.integers(1, 4),  # grids
    st.integers(1, 5),  # rows
    st.integers(1, 9),  # columns
    st.sampled_from([1, 2, 10, 64, 4100]),  # the bytes of an item
)


@given(st.lists(RANGES, min_size=1, max_size=3), st.data())
def test_any_read_gives_the_bytes_of_a_transposed_copy(tmp_path_factory, ranges, data):
    random = np.random.default_rng(0)
    stored = expected = b""
    transpositions = []
    for gap, *shape in ranges:
        before = random.bytes(gap)
        grids = random.integers(0, 256, shape, np.uint8)
        transpositions.append(Transposition(Extent(1, len(stored) + gap, grids.size), *shape[1:]))
        stored += before + grids.tobytes()
        expected += before + grids.swapaxes(1, 2).tobytes()
    path = tmp_path_factory.getbasetemp() / "transposed"
    path.write_bytes(stored)
    start = ALIGNMENT * data.draw(st.integers(0, (len(stored) - 1) // ALIGNMENT))
    size = data.draw(st.integers(1, len(stored) - start))

    files = TransposedFiles(LocalFiles([path, path, path]), transpositions)
    files.open()
    for file, contents in enumerate((stored, expected, stored)):
        buffer = mmap.mmap(-1, round_up(size, ALIGNMENT))
        files.read(Extent(file, start, size), memoryview(buffer), ReadPriority.NOW)
        assert buffer[:size] == contents[start : start + size]
    files.close()
