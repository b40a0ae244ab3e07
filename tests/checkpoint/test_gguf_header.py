"""GGUF headers and splits: those that the `gguf` package writes are read, and any others get one clear message."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf_files import Blocks, quantized, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit import CheckpointError
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.gguf.tensor_types import TENSOR_TYPES, UNSUPPORTED_TYPES
from tightfit.checkpoint.source import LocalFolder
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.sizes import MB

METADATA = {"count": 7, "offset": -3, "epsilon": 1e-5, "flag": True, "text": "é", "heads": [1, 2], "words": ["a", "bc"]}
TENSORS = {
    "first": quantized(np.arange(192).reshape(3, 64), "Q8_0"),
    "second": np.arange(5, dtype=np.float32),
    "third": Blocks("Q4_K", np.arange(2 * 3 * 144).astype(np.uint8).reshape(2, 3, 144)),
}
KINDS = [("first", "Q8_0", (3, 64)), ("second", "F32", (5,)), ("third", "Q4_K", (2, 3, 256))]


def read(path):
    return GgufModel(LocalFolder(path.parent), path.name)


def refused(path, message):
    with pytest.raises(CheckpointError, match=message) as error:
        Checkpoint(path)
    assert str(path.parent) in str(error.value) and "\n" not in str(error.value)


def patched(data, after, layout, *values, skip=0):
    """Overwrites the fields that begin `skip` bytes after a name."""
    start = data.index(after) + len(after) + skip
    fields = struct.pack(layout, *values)
    return data[:start] + fields + data[start + len(fields) :]


def with_type(data, type_id):
    return patched(data, b"first", "<I", type_id, skip=20)


@pytest.fixture
def sample(tmp_path):
    return write_gguf(tmp_path / "model.gguf", "test", METADATA, TENSORS)


@pytest.fixture
def splits(tmp_path):
    write_gguf(tmp_path / "model.gguf", "test", METADATA, TENSORS, tensors_per_split=1)
    return sorted(tmp_path.glob("*.gguf"))


def assert_is_the_sample(model, folder):
    assert METADATA.items() <= model.metadata.values.items()
    assert [tensor[:3] for tensor in model.tensors] == KINDS
    for tensor, written in zip(model.tensors, TENSORS.values(), strict=True):
        file, offset, size = tensor.extent
        assert (folder / model.files[file]).read_bytes()[offset : offset + size] == written.data.tobytes()


def test_the_types_are_those_of_the_gguf_package():
    for type_id, sizes in gguf.GGML_QUANT_SIZES.items():
        if type_id.name != "Q8_1":  # no file has it, and releases of the package disagree about its size
            assert TENSOR_TYPES[type_id] == (type_id.name, *sizes)


def test_each_quantized_type_has_kernels_or_is_refused_by_name(tmp_path):
    for name, block_weights, block_bytes in TENSOR_TYPES.values():
        if block_weights > 1:
            assert BLOCK_TYPES.get(name.lower()) == (
                None if name in UNSUPPORTED_TYPES else (block_weights, block_bytes)
            )
    tensors = {"only": Blocks("Q1_0", np.zeros((2, 18), np.uint8))}
    refused(write_gguf(tmp_path / "model.gguf", "llama", {}, tensors), "only has the type Q1_0, which is not supported")


@pytest.mark.parametrize(("version", "alignment"), [(3, None), (2, None), (3, 8), (3, 4096)])
def test_versions_and_alignments(tmp_path, version, alignment):
    path = write_gguf(tmp_path / "model.gguf", "test", METADATA, TENSORS, alignment=alignment)
    path.write_bytes(patched(path.read_bytes(), b"GGUF", "<I", version))
    assert_is_the_sample(read(path), tmp_path)


def test_any_split_leads_to_all_of_them(splits, tmp_path):
    for split in splits:
        assert_is_the_sample(read(split), tmp_path)


def test_a_merged_file_may_keep_a_splits_name_and_a_count_of_zero(tmp_path):
    metadata = METADATA | {"split.no": 0, "split.count": 0, "split.tensors.count": 3}
    assert_is_the_sample(read(write_gguf(tmp_path / "m-00001-of-00002.gguf", "test", metadata, TENSORS)), tmp_path)


def test_a_long_header_is_read_once_and_in_little_memory(tmp_path):
    class CountingFolder(LocalFolder):
        def read_range(self, file, offset, size):
            reads.append(size)
            return super().read_range(file, offset, size)

    words = [b"\xff" * (number % 500) + b"%d" % number for number in range(48_000)]
    metadata = {"words": words, "scores": [number / 2 for number in range(2000)], "last": 1}
    path = write_gguf(tmp_path / "model.gguf", "test", metadata, TENSORS)
    reads = []
    tracemalloc.start()
    model = GgufModel(CountingFolder(tmp_path), path.name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5 * MB and len(reads) < 20 and 11 * MB < sum(reads) <= path.stat().st_size
    assert model.metadata.values == {"general.architecture": "test", "last": 1}
    assert (model.array_length("words"), model.array_length("last")) == (len(words), None)
    assert list(model.read_array("words")) == words
    assert model.read_array("scores").tolist() == metadata["scores"]


DAMAGE = {
    "is empty": lambda data: b"",
    "ends inside its header": lambda data: data[:150],
    "truncated: it has": lambda data: data[:-40],
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "not a GGUF file: it begins with b'<html>": lambda data: b"<html>Log in</html>",
    "the GGML format": lambda data: b"tjgg" + data[4:],
    "version 1, and only": lambda data: patched(data, b"GGUF", "<I", 1),
    "claims 1,099,511,627,776 tensors": lambda data: patched(data, b"GGUF", "<Q", 1 << 40, skip=4),
    "claims 1,099,511,627,776 metadata keys": lambda data: patched(data, b"GGUF", "<Q", 1 << 40, skip=12),
    "bytes for text": lambda data: patched(data, b"text", "<Q", 1 << 63, skip=4),
    "items for words": lambda data: patched(data, b"words", "<Q", 1 << 50, skip=8),
    "heads has the unknown value type 9": lambda data: patched(data, b"heads", "<I", 9, skip=4),
    "the key count twice": lambda data: data.replace(b"heads", b"count"),
    "is not valid as a tensor's name": lambda data: data.replace(b"first", b"\x1b[2J\n"),
    "the tensor first more than once": lambda data: data.replace(b"third", b"first"),
    "9 dimensions for first": lambda data: patched(data, b"first", "<I", 9),
    "claims the shape": lambda data: patched(data, b"first", "<Q", 1 << 62, skip=4),
    "rows of 63 weights, but Q8_0 has blocks of 32": lambda data: patched(data, b"first", "<Q", 63, skip=4),
    "second overlaps first": lambda data: patched(data, b"second", "<Q", 32, skip=16),
    "third begins at byte 9,223": lambda data: patched(data, b"third", "<Q", 1 << 63, skip=32),
    "first has the type 77, which is unknown": lambda data: with_type(data, 77),
    "IQ4_KS, which belongs to the fork ik_llama.cpp": lambda data: with_type(data, 144),
    "Q4_0_8_8, which llama.cpp has retired": lambda data: with_type(data, 33),
    "the id of Q2_0 but not its size.*fork": lambda data: with_type(data, 42),
    "the id of F8_E4M3 but not its size.*fork": lambda data: with_type(data, 43),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files(sample, message):
    sample.write_bytes(DAMAGE[message](sample.read_bytes()))
    refused(sample, message)


def test_big_endian_files_and_bad_alignments(tmp_path):
    path = tmp_path / "model.gguf"
    refused(write_gguf(path, "test", {}, {"only": np.ones(3, np.float32)}, big_endian=True), "big-endian")
    refused(write_gguf(path, "test", {"general.alignment": 48}, TENSORS), "48, which is not a power of two")


@pytest.mark.parametrize(
    ("architecture", "metadata", "tensors", "message"),
    [
        ("clip", {}, TENSORS, "an mmproj file"),
        ("", {"general.type": "imatrix"}, TENSORS, "an imatrix file"),
        ("llama", {"general.type": "adapter", "adapter.type": "lora"}, TENSORS, "a LoRA adapter"),
        ("llama", {"tokenizer.ggml.tokens": ["a"]}, {}, "only a vocabulary"),
    ],
)
def test_files_that_are_not_models(tmp_path, architecture, metadata, tensors, message):
    refused(write_gguf(tmp_path / "model.gguf", architecture or "none", metadata, tensors), message)


def test_splits_that_are_missing_renamed_or_mixed_up(splits, tmp_path):
    first, second, third = splits
    second.write_bytes(third.read_bytes())
    refused(first, f"{second.name} is not split 2 of 3")
    second.write_bytes(third.read_bytes()[:-40])
    refused(first, f"{second.name} is truncated")
    second.unlink()
    refused(first, f"{second.name} is missing")
    refused(first.rename(tmp_path / "renamed.gguf"), "is split 1 of 3.*ends in -00001-of-00003.gguf")
    refused(third, f"{first.name} is missing")


_FIELDS = st.binary(min_size=1, max_size=2) | st.integers(0, 64).map(lambda bits: struct.pack("<Q", (1 << bits) - 1))


@settings(max_examples=200)
@given(edits=st.lists(st.tuples(st.integers(4, 460), _FIELDS), max_size=3), length=st.none() | st.integers(0, 1600))
def test_any_header_is_read_or_refused(tmp_path_factory, edits, length):
    path = write_gguf(tmp_path_factory.getbasetemp() / "fuzz.gguf", "test", METADATA, TENSORS)
    data = bytearray(path.read_bytes())
    for position, field in edits:
        data[position : position + len(field)] = field
    file_size = path.write_bytes(data[:length])
    try:
        model = read(path)
    except CheckpointError as error:
        assert str(path) in str(error) and str(error).isprintable()
        return
    end = 0
    for _, offset, size in sorted(tensor.extent for tensor in model.tensors):
        assert end <= offset <= file_size - size
        end = offset + size
    for key, value in model.metadata.values.items():
        if isinstance(value, list):
            assert len(list(model.read_array(key))) == len(value)
