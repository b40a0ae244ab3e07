"""Reads of neighbouring ranges that run at the same time."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from tightfit.checkpoint.remote.remote_files import CachedRanges
from tightfit.platform.files import CACHE_BLOCK_BYTES as BLOCK

DATA = random.Random(0).randbytes(3 * BLOCK)
MIDDLE = BLOCK + 1000


@pytest.mark.parametrize("first_fails", [False, True])
def test_the_block_between_them_is_fetched_once(first_fails):
    first_began, second_began, fetched = threading.Event(), threading.Event(), []

    def fetch(file, offset, blocks, cancelled):
        if offset == 0:
            first_began.set()
            assert second_began.wait(30)
            if first_fails:
                raise OSError("The network was down.")
        second_began.set()
        for number, block in enumerate(blocks, start=offset // BLOCK):
            block[:] = DATA[number * BLOCK :][:BLOCK]
            fetched.append(number)

    full_cache = Mock(load=lambda file, first, blocks, always: [range(len(blocks))], store=Mock(return_value=False))
    ranges = CachedRanges(Mock(fetch=fetch), full_cache)
    left, right = bytearray(MIDDLE - 10), bytearray(len(DATA) - MIDDLE)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(ranges.read, "file", 10, memoryview(left), always=True)
        assert first_began.wait(30)
        assert not ranges.read("file", MIDDLE, memoryview(right), always=True)

    assert right == DATA[MIDDLE:]
    if first_fails:
        assert isinstance(first.exception(), OSError) and sorted(fetched) == [1, 2]
    else:
        assert left == DATA[10:MIDDLE] and sorted(fetched) == [0, 1, 2]
