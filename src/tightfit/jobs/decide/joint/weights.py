"""Finds the joint head's weights in its file, and checks them against its config."""

from collections.abc import Iterator

from tightfit.checkpoint.safetensors import TensorInfo, read_tensors
from tightfit.jobs.decide.head_runner import HeadRunner, HeadShape, check_tensors
from tightfit.jobs.decide.joint.config import JointHeadConfig
from tightfit.runtime.model_loader import JOINT_HEAD_CONFIG, JOINT_HEAD_WEIGHTS, ModelSpec


def joint_head_runner(spec: ModelSpec, config: JointHeadConfig) -> HeadRunner:
    """Returns the runner of a model's joint head. It reads only the header, and downloads no file from the Hub."""
    source = spec.checkpoint.source
    stored = {tensor.name: tensor for tensor in read_tensors(source, JOINT_HEAD_WEIGHTS)}
    expected = config.tensors()
    check_tensors(f"{source.name}/{JOINT_HEAD_WEIGHTS}", stored, expected, authority=JOINT_HEAD_CONFIG)

    tensors = [part for name in expected for part in _split_in_projection(stored[name])]
    shape = HeadShape(
        tensors={tensor.name: tensor.shape for tensor in tensors},
        tables=("type_embedding.weight",),
        scratch_bytes=config.scratch_bytes,
        head_dim=config.width,
    )
    return HeadRunner(spec, tensors, shape)


def _split_in_projection(tensor: TensorInfo) -> Iterator[TensorInfo]:
    """Yields a tensor, or the `kv_proj` and `q_proj` parts of one in which torch stacks queries, keys and values."""
    module, is_stacked, kind = tensor.name.partition("in_proj_")
    if not is_stacked:
        yield tensor
        return
    width = tensor.shape[0] // 3
    part_bytes = tensor.extent.size // 3
    for name, first_part, parts in (("kv_proj", 1, 2), ("q_proj", 0, 1)):
        extent = tensor.extent._replace(offset=tensor.extent.offset + first_part * part_bytes, size=parts * part_bytes)
        yield TensorInfo(f"{module}{name}.{kind}", tensor.dtype, (parts * width, *tensor.shape[1:]), extent)
