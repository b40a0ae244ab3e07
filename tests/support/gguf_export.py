"""Writes a model as GGUF through `GgufConversion`, with plain rounding in place of the solver."""

from contextlib import closing

import numpy as np

from tightfit.config import EngineConfig
from tightfit.jobs.quantize.gguf.conversion import GgufConversion
from tightfit.jobs.quantize.source_reader import SourceReader, plan_source_buffers
from tightfit.ops.block_encoding import encode_blocks
from tightfit.ops.linalg import blocks
from tightfit.runtime.model_loader import open_model

_ROWS_AT_ONCE = 37  # so that blocks of rows begin and end inside heads


def open_source(model):
    return open_model(EngineConfig(model=model, threads=1))


def source_reader(spec, conversion, files):
    weights = [matrix.weight for matrix in conversion.matrices] + files.other_weights
    return closing(SourceReader(spec.checkpoint.open_shards(), plan_source_buffers(weights, 1), spec.device))


def export(model, out, mix="F32"):
    """Returns the path of the file, or of its first split."""
    spec = open_source(model)
    conversion = GgufConversion(spec)
    types = conversion.types_of_mix(mix, calibrated=False)
    files = conversion.files(types, file_name=out.name, type_name=mix)
    writer = files.create(out.parent)
    reported = []
    with source_reader(spec, conversion, files) as source:
        writer.write_others(source, reported.append)
        for matrix in conversion.matrices:
            order = conversion.column_order(matrix)
            for first_row, values in source.read_rows(matrix.weight):
                ordered = values if order is None else np.ascontiguousarray(values[:, order])
                encoded = encode_blocks(source.algebra, ordered, types[matrix.unit])
                for rows in blocks(len(encoded), _ROWS_AT_ONCE):
                    writer.write_rows(matrix, first_row + rows.start, encoded[rows])
    assert sum(reported) == files.other_bytes
    assert sum(path.stat().st_size for path in writer.paths) == files.total_bytes
    return writer.paths[0]
