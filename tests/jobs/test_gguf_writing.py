"""The GGUF container as `quantize` writes it, read back by the gguf package and by our own reader."""

import gguf
import numpy as np
import pytest

from tightfit.checkpoint.gguf.model_files import GgufModel
from tightfit.checkpoint.source import LocalFolder
from tightfit.jobs.quantize.gguf import header
from tightfit.jobs.quantize.gguf.header import GgufSplits, MetadataValue, PackedStrings, TensorEntry

WORDS = [f"wörd {index}".encode() for index in range(9000)]
SETTINGS = {
    "general.architecture": MetadataValue("string", "llama"),
    "a.uint8": MetadataValue("uint8", 255),
    "a.int8": MetadataValue("int8", -128),
    "a.uint16": MetadataValue("uint16", 65535),
    "a.int16": MetadataValue("int16", -3),
    "a.uint32": MetadataValue("uint32", np.int64(2**32 - 1)),
    "a.int32": MetadataValue("int32", [-1, 7]),
    "a.float32": MetadataValue("float32", 0.25),
    "a.bool": MetadataValue("bool", [True, False]),
    "a.string": MetadataValue("string", ["", "日本語"]),
    "a.uint64": MetadataValue("uint64", 2**64 - 1),
    "a.int64": MetadataValue("int64", -(2**40)),
    "a.float64": MetadataValue("float64", 1e-300),
}
METADATA = SETTINGS | {
    "a.words": MetadataValue("string", PackedStrings(WORDS)),
    "a.scores": MetadataValue("float32", np.arange(2000.0)),
}


def random_entries(rng, count):
    shapes = {"F32": (7,), "BF16": (3, 5), "Q8_0": (3, 96), "Q4_K": (2, 3, 512), "IQ4_NL": (5, 32)}
    return [TensorEntry(f"t.{i}", str(dtype), shapes[dtype]) for i, dtype in enumerate(rng.choice(list(shapes), count))]


def write_in_pieces(files, entries, rng):
    """Writes random data in a random order, and returns it by name."""
    data = {entry.name: rng.integers(0, 256, entry.size, np.uint8) for entry in entries}
    pieces = [(name, start) for name in data for start in range(0, len(data[name]), 100)]
    for index in rng.permutation(len(pieces)):
        name, start = pieces[index]
        files.write(name, start, data[name][start : start + 100])
    return data


def read_data(paths):
    return {tensor.name: tensor.data.tobytes() for path in paths for tensor in gguf.GGUFReader(path).tensors}


def test_every_value_and_tensor_is_read_back(tmp_path):
    rng = np.random.default_rng(0)
    entries = random_entries(rng, 12)
    splits = GgufSplits("m.gguf", METADATA, entries)
    files = splits.create(tmp_path)
    data = write_in_pieces(files, entries, rng)

    assert splits.files == ["m.gguf"] and splits.total_bytes == (tmp_path / "m.gguf").stat().st_size
    reader = gguf.GGUFReader(files.paths[0])
    for key, (value_type, value) in SETTINGS.items():
        assert (reader.fields[key].types[-1].name.lower(), reader.fields[key].contents()) == (value_type, value)
    assert {tensor.name: tensor.data.tobytes() for tensor in reader.tensors} == {
        n: d.tobytes() for n, d in data.items()
    }
    model = GgufModel(LocalFolder(tmp_path), "m.gguf")
    assert [(tensor.name, tensor.dtype, tensor.shape) for tensor in model.tensors] == entries
    assert list(model.read_array("a.words")) == WORDS
    assert model.read_array("a.scores").tolist() == list(range(2000))


@pytest.mark.parametrize("limit", [1500, 2600, 4000, 9000])
def test_a_large_model_is_split_under_the_limit(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(header, "MAX_FILE_BYTES", limit)
    rng = np.random.default_rng(limit)
    entries = random_entries(rng, 40)
    splits = GgufSplits("m-1.7B.gguf", SETTINGS, entries)
    files = splits.create(tmp_path)
    data = write_in_pieces(files, entries, rng)

    count = len(splits.files)
    assert count > 1 and splits.files[1] == f"m-1.7B-00002-of-{count:05}.gguf"
    assert splits.total_bytes == sum(path.stat().st_size for path in tmp_path.iterdir())
    for number, path in enumerate(files.paths):
        reader = gguf.GGUFReader(path)
        assert path.stat().st_size <= limit or len(reader.tensors) == 1
        fields = [reader.fields[f"split.{key}"] for key in ("no", "count", "tensors.count")]
        typed = [(field.types[0].name, field.contents()) for field in fields]
        assert typed == [("UINT16", number), ("UINT16", count), ("INT32", 40)]
    assert read_data(files.paths) == {name: values.tobytes() for name, values in data.items()}
    model = GgufModel(LocalFolder(tmp_path), splits.files[-1])
    assert [tensor.name for tensor in model.tensors] == list(data)


def test_creating_the_files_again_keeps_their_data(tmp_path):
    rng = np.random.default_rng(1)
    entries = random_entries(rng, 5)
    write_in_pieces(GgufSplits("m.gguf", SETTINGS, entries).create(tmp_path), entries, rng)
    before = (tmp_path / "m.gguf").read_bytes()
    GgufSplits("m.gguf", SETTINGS, entries).create(tmp_path)
    assert (tmp_path / "m.gguf").read_bytes() == before


def test_nothing_is_written_outside_a_tensor_or_in_part_of_a_block(tmp_path):
    files = GgufSplits("m.gguf", SETTINGS, [TensorEntry("t", "F32", (4,))]).create(tmp_path)
    with pytest.raises(ValueError, match="outside the 16 bytes of t"):
        files.write("t", 4, np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="Q4_K has blocks of 256"):
        GgufSplits("m.gguf", SETTINGS, [TensorEntry("t", "Q4_K", (4, 576))])
