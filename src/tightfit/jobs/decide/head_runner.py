"""Runs a decision head on the operations that the backbone uses, with its weights in a `WeightStore` of their own.

The head needs the final states of a whole prompt, which may have taken many batches, or have come from a GPU or a
cluster. So it runs after the backbone, on this process's CPU. Its store is open only while it runs and streams the
weights, unless a job has the memory to keep them resident.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from copy import copy
from typing import NamedTuple

from tightfit import ops
from tightfit.checkpoint.safetensors import TensorInfo
from tightfit.checkpoint.tensor_index import TensorIndex
from tightfit.errors import CheckpointError
from tightfit.formats.resolver import WeightResolver
from tightfit.jobs.decide.interfaces import Floats
from tightfit.kv.options import EXACT_KV
from tightfit.memory.budget import thread_overhead_bytes
from tightfit.memory.layer_needs import BlockNeeds, MatrixSpec, ModelNeeds, VectorSpec
from tightfit.memory.layer_weights import LayerWeights
from tightfit.memory.plan import MemoryPlan
from tightfit.memory.planner import ArenaPlanner
from tightfit.memory.weight_map import WeightMap
from tightfit.memory.weight_store import WeightStore
from tightfit.platform.files import LocalFiles
from tightfit.runtime.model_loader import ModelSpec
from tightfit.sizes import round_up

TensorShapes = dict[str, tuple[int, ...]]

_LAYER_NORM_EPS = 1e-5  # torch's default
_FLOAT_DTYPES = ("BF16", "F16", "F32")
_HEAD_DIM_MULTIPLE = 16  # attention pads a head to this


class HeadShape(NamedTuple):
    """What a head declares, so that its memory can be planned."""

    tensors: TensorShapes
    """Every tensor's shape, by torch's name for it, in the order of use."""
    tables: tuple[str, ...]
    """The matrices that are embeddings, and not the weights of linears."""
    scratch_bytes: int
    head_dim: int
    """The size of its largest attention head."""


class HeadModule(NamedTuple):
    """One module of a running head, with torch's layers as its methods. They take names relative to `prefix`."""

    backend: ops.Backend
    weights: LayerWeights
    prefix: str = ""

    def submodule(self, name: str) -> "HeadModule":
        return self._replace(prefix=f"{self.prefix}{name}.")

    @contextmanager
    def pushed(self, values: Floats) -> Iterator[ops.Activation]:
        """Pushes a copy of `values` [rows, width]. It is popped after the block, with all that was pushed since."""
        stack_top = self.backend.stack_top
        yield ops.start(self.backend, values.shape[1], [False] * len(values), values)
        self.backend.stack_top = stack_top

    def linear(self, name: str, x: ops.Activation, into: Floats | None = None) -> ops.Activation:
        return self.weights.linear(self.prefix + name, x, into)

    def layer_norm(self, name: str, x: ops.Activation) -> ops.Activation:
        weight = self.weights.vector(f"{self.prefix}{name}.weight")
        bias = self.weights.vector(f"{self.prefix}{name}.bias")
        return ops.layer_norm(x, weight, bias, _LAYER_NORM_EPS)

    def mlp(self, x: ops.Activation, *, up: str, down: str) -> ops.Activation:
        """Applies two linears, with the exact GELU between them."""
        return self.linear(down, ops.activate(self.linear(up, x), ops.GateKind.exact_gelu))

    def values(self, name: str) -> Floats:
        """Returns a copy of a tensor that belongs to no linear, flattened."""
        values: Floats = ops.export(self.weights.vector(self.prefix + name))[0]
        return values


class HeadRunner:
    """Loads a model's decision head whenever it is to run. Creating it reads no weight, and downloads none."""

    def __init__(self, spec: ModelSpec, tensors: Sequence[TensorInfo], shape: HeadShape) -> None:
        """`tensors` are those of the head's file, and have passed `check_tensors`."""
        assert spec.decision_head_file
        self._file = spec.decision_head_file
        self._source = spec.checkpoint.source
        self._device = spec.device._replace(gpu=None)
        self._kept_store: WeightStore | None = None

        head_checkpoint = copy(spec.base_checkpoint)
        head_checkpoint.tensors = TensorIndex(self._source.name, [self._file], tensors)
        head_checkpoint.adapters = []
        needs = ModelNeeds(spec.decoder.hidden_size, embedding=None, layers=(_block_needs(shape),), head=None)
        self._weight_map = WeightMap(needs, WeightResolver(head_checkpoint))

        threads = self._device.threads
        attention_bytes = ops.attention_bytes(round_up(shape.head_dim, _HEAD_DIM_MULTIPLE))
        overhead_bytes = thread_overhead_bytes(threads + LocalFiles.threads) + threads * attention_bytes
        planner = ArenaPlanner(self._weight_map, EXACT_KV, overhead_bytes, vocab_size=0, stateless=True)
        minimum = planner.minimum(context=1)
        self._streaming_plan = planner.plan(minimum, context=1)
        self._resident_plan = planner.plan(minimum + 2 * self._weight_map.dense_bytes, context=1)

    @property
    def streaming_bytes(self) -> int:
        """The memory that it takes while it runs."""
        return self._streaming_plan.peak_bytes

    @property
    def resident_bytes(self) -> int:
        """The further memory that it takes while it is `kept_resident`."""
        return max(0, self._resident_plan.peak_bytes - self.streaming_bytes)

    def run(self, forward: Callable[[HeadModule], Floats]) -> Floats:
        """Calls `forward` with the head's top module, and returns its result."""
        opened = nullcontext(self._kept_store) if self._kept_store else closing(self._open(self._streaming_plan))
        with opened as store, store.batch(tokens=1):
            store.make_room(tokens=1, segments=None)
            return forward(HeadModule(store.backend, store.blocks[0]))

    @contextmanager
    def kept_resident(self) -> Iterator[None]:
        """Holds all the weights in memory during the block, so that `run` reads nothing."""
        with closing(self._open(self._resident_plan)) as store:
            self._kept_store = store
            try:
                yield
            finally:
                self._kept_store = None

    def _open(self, plan: MemoryPlan) -> WeightStore:
        files = LocalFiles(self._source.paths([self._file]), self._source.versions)
        return WeightStore(self._weight_map, plan, files, self._device)


def weight_and_bias(prefix: str, weight_shape: tuple[int, ...]) -> TensorShapes:
    """Returns the shapes of the two tensors of a linear or a LayerNorm."""
    return {f"{prefix}weight": weight_shape, f"{prefix}bias": weight_shape[:1]}


def check_tensors(file: str, tensors: Mapping[str, TensorInfo], expected: TensorShapes, *, authority: str) -> None:
    """Refuses a head's file unless it has exactly the tensors that `authority` calls for, as floats."""
    for name, shape in expected.items():
        tensor = tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{file} has no tensor {name}, which {authority} calls for.")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{file}: {name} has the shape {list(tensor.shape)}, but {authority} implies {list(shape)}."
            )
        if tensor.dtype not in _FLOAT_DTYPES:
            raise CheckpointError(f"{file}: {name} is {tensor.dtype}, and must be BF16, F16 or F32.")
    if unexpected := tensors.keys() - expected.keys():
        raise CheckpointError(f"{file} has {min(unexpected)}, which {authority} does not call for.")


def _block_needs(shape: HeadShape) -> BlockNeeds:
    """Declares each matrix as a linear, with its bias if it has one, and every other tensor as a vector."""
    linears = {}
    for name, tensor_shape in shape.tensors.items():
        if len(tensor_shape) == 2 and name not in shape.tables:
            module = name.removesuffix(".weight")
            rows, columns = tensor_shape
            linears[module] = (MatrixSpec(module, rows, columns, bias=f"{module}.bias" in shape.tensors),)
    vectors = {
        name: VectorSpec(name, tensor_shape)
        for name, tensor_shape in shape.tensors.items()
        if name.rpartition(".")[0] not in linears
    }
    return BlockNeeds(linears=linears, vectors=vectors, scratch=(lambda tokens: shape.scratch_bytes,))
