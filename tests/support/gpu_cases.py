"""Single operations, which any back end can run. As a program, it compiles their kernels for the GPU it is given."""

import json
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf_files import decode_blocks

from tightfit import ops
from tightfit.checkpoint.checkpoint import Checkpoint
from tightfit.formats.gguf import BLOCK_TYPES
from tightfit.formats.resolver import WeightResolver
from tightfit.formats.weight import Weight, WeightTable
from tightfit.kv.cache_config import KVCacheConfig
from tightfit.kv.cache_shape import CacheShape
from tightfit.kv.options import KVOptions
from tightfit.kv.paged_cache import PagedKVCache
from tightfit.kv.state_specs import attention_spec
from tightfit.memory import weight_chunks
from tightfit.memory.weight_source import FileWeightSource
from tightfit.ops.gpu_layout import GpuWeightPack
from tightfit.platform.arena import Arena, Region
from tightfit.platform.async_reader import AsyncReader
from tightfit.platform.files import Extent, ReadPriority

SIZE = 1 << 25
KEPT, SCRATCH = Region(0, SIZE // 2), Region(SIZE // 2, SIZE)


class Rig:
    """A back end of a `kind`, or else the CPU's."""

    def __init__(self, kind=None, device="stand-in", isa="portable", threads=1):
        self.arena, self.random = Arena(SIZE), np.random.default_rng(0)
        self.backend = self.host = ops.CpuBackend(self.arena, ops.Device(isa, threads))
        if kind:
            self.backend = kind(ops.open_gpu(device, None), SIZE, self.host)
            self.backend.transfers.page_lock(self.arena.bytes, Region(0, SIZE))
        self.backend.begin(SCRATCH)
        self.workshop = self.arena.allocate(1 << 20)

    def close(self):
        self.backend.close()

    def normal(self, decode, width, scale=1):
        values = scale * self.random.standard_normal((len(decode), width), np.float32)
        return ops.start(self.backend, width, decode, values)

    def put(self, values, decode=False):
        """Returns an activation with these values, which is a view of some columns of a wider one."""
        values = np.atleast_2d(values).astype(np.float32)
        padded = np.pad(values, [(0, 0), (3, 2)], constant_values=np.nan)
        return ops.columns(ops.start(self.backend, padded.shape[1], [decode] * len(values), padded), 3, values.shape[1])

    def slices(self, folder, name, rows, columns, piece_rows):
        checkpoint, found = Checkpoint(folder), []
        weight = WeightResolver(checkpoint).matrix(name, rows, columns, bias=True)
        with closing(AsyncReader(checkpoint.open_shards(), self.arena)) as reader:
            loader = FileWeightSource(reader, self.host, self.workshop)
            for piece in weight_chunks.split_weights([weight], piece_rows * weight_chunks.row_bytes(weight)):
                start, layout = (
                    self.arena.allocate(piece.footprint_bytes).start,
                    weight_chunks.plan_weight_reads([piece.weight]),
                )
                (slice,) = loader.load([piece.weight], [piece.column], start, ReadPriority.NOW).wait()
                if self.backend is not self.host:
                    places = [start + place for place in layout.offsets]
                    image, runs = GpuWeightPack.of([piece.weight], [piece.column], places, start + layout.size)
                    assert image.size <= piece.footprint_bytes
                    self.backend.transfers.upload([(at, start + to, size) for at, to, size in runs]).wait_on_gpu()
                    image.layouts[0].reordered, (slice,) = slice.reordered, image.slices(start)
                found.append(slice)
        return found

    def pack(self, *weights, group=1):
        """Uploads the weights of one linear as one pack. Each is (rows, columns, {role: (type, array)})."""
        described, places, columns = [], [], [0]
        for rows, width, arrays in weights:
            tables = {}
            for role, (type, array) in arrays.items():
                start = self.arena.allocate(array.nbytes).start
                self.arena.bytes[start : start + array.nbytes] = array.ravel().view(np.uint8)
                places.append(start)
                tables[role] = WeightTable(role, type, Extent(0, 0, array.nbytes))
            described.append(Weight(rows, width, tables, group))
            columns.append(columns[-1] + rows)
        if self.backend is self.host:
            offsets = iter(places)
            return [
                self.host.slice(weight, offsets, column) for weight, column in zip(described, columns, strict=False)
            ]
        pack, runs = GpuWeightPack.of(described, columns[:-1], places, spare=0)
        start = self.arena.allocate(pack.size).start
        self.backend.transfers.upload([(at, start + to, size) for at, to, size in runs]).wait_on_gpu()
        return pack.slices(start)


@contextmanager
def stored(format, **shapes):
    """A folder with matrices of these shapes, and what each stands for: its values and its bias."""
    import packers
    import torch
    from safetensors.torch import save_file

    def floats(weight):
        return {"weight": weight.to(getattr(torch, format))}, weight.to(getattr(torch, format))

    torch.manual_seed(0)
    (_, packer, config), tensors, values = packers.FORMATS.get(format, (None, floats, {})), {}, {}
    for name, shape in shapes.items():
        (own, decoded), bias = packer(torch.randn(shape) / 8), torch.randn(shape[0]).bfloat16()
        tensors |= {f"{name}.{kind}": value.contiguous() for kind, value in (own | {"bias": bias}).items()}
        values[name] = decoded.double().numpy(), bias.double().numpy()
    with TemporaryDirectory() as folder:
        save_file(tensors, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder, values


def product(rig, format, rows=72, columns=640, piece_rows=40, decode=(False, True, False, False, True)):
    """What was found, and what was expected."""
    x = rig.normal(decode, columns)
    with stored(format, m=(rows, columns)) as (folder, values):
        out = ops.linear(x, rows, [[rig.slices(folder, "m", rows, columns, piece_rows)]])
    return ops.export(out), ops.export(x) @ values["m"][0].T + values["m"][1]


def random_blocks(random, type, rows, columns):
    """Rows of random bytes. Only the blocks whose largest weight is of an ordinary size are kept."""
    block = BLOCK_TYPES[type]
    count, kept = rows * columns // block.weights, []
    while len(kept) < count:
        blocks = random.integers(0, 256, (1024, block.bytes), np.uint8)
        largest = np.abs(decode_blocks(type, blocks)).max(1)
        kept.extend(blocks[(largest > 0.03) & (largest < 0.5)])
    return np.reshape(kept[:count], (rows, -1))


def block_product(rig, types, rows=9, columns=768, decode=(False, True, False)):
    """Multiplies by a matrix of each GGUF type, with a bias, in one linear. Returns what was found and expected."""
    weights, matrices, biases = [], [], rig.random.standard_normal((len(types), rows), np.float32)
    for type, bias in zip(types, biases, strict=True):
        data = random_blocks(rig.random, type, rows, columns)
        weights.append((rows, columns, {"data": (type, data), "bias": ("f32", bias)}))
        matrices.append(decode_blocks(type, data))
    x = rig.normal(decode, columns)
    out = ops.linear(x, biases.size, [[rig.pack(*weights)]])
    return ops.export(out), ops.export(x) @ np.vstack(matrices).astype(np.float64).T + biases.ravel()


def rowwise(rig):
    decode, found = [False, True], []
    x, y, weight = rig.normal(decode, 1200), rig.normal(decode, 1200), rig.normal([False], 24)
    found.append(ops.export(ops.rms_norm(x, rig.normal([False], 1200), 1e-2)))
    ops.norm_in_place(ops.columns(x, 6, 96), weight, 1e-6, 48)
    ops.add_gated(y, x, rig.normal(decode, 1))
    ops.add(x, y, 0.3)
    for kind, limit, interleaved in (("silu", 0, False), ("gelu", 0, False), ("clamped", 1.5, True)):
        how = ops.Gate(ops.GateKind[kind], 1.7, limit)
        found.append(ops.export(ops.gate(rig.normal(decode, 2200, 2), how, interleaved)))
    return np.hstack([ops.export(x), *found])


ROUTERS = {
    "softmax": ops.Router(3, False),
    "renormalized": ops.Router(2, True),
    "grouped": ops.Router(3, True, ops.Scoring.sigmoid, 1.7, 3, 2),
}


def mixture(rig, router, decode):
    """All experts in one call if the back end can, and else in two waves."""
    shapes = {f"{half}{n}": shape for n in range(6) for half, shape in (("up", (32, 32)), ("down", (32, 16)))}
    with stored("float32", **shapes) as (folder, _):
        slices = {name: rig.slices(folder, name, *shape, 32) for name, shape in shapes.items()}
    up, down = ([slices[f"{half}{n}"] for n in range(6)] for half in ("up", "down"))
    x, shape = rig.normal(decode, 32), (16, ops.Gate(ops.GateKind.silu), False)
    routing = ops.Routing(ROUTERS[router], rig.normal(decode, 6), rig.normal([False], 6, 0.3))
    if out := ops.ExpertBank(rig.backend.fused_moe(up, down, *shape[1:]), shape[0])(x, routing):
        return ops.export(out)
    waves = ops.MoeOp(x, routing, *shape)
    for loads in (routing.loads[1::2], routing.loads[::2]):
        experts, rows = zip(*loads, strict=True)
        waves.down(waves.up(experts, sum(rows), [[up[each] for each in experts]]), [[down[each] for each in experts]])
    return ops.export(waves.combine())


def turning(pairs):
    return (0.5 ** np.arange(pairs)).tolist()


HEADS = {
    "plain": ops.Heads(2, 2, 24, 0.2, 0, turning(12), 1.1),
    "window": ops.Heads(2, 1, 40, 0.2, 70, turning(8), 1, gated=True),
    "latent": ops.Heads(2, 1, 40, 0.2, 0, turning(4), 1, True, latent=32),
    "capped": ops.Heads(2, 1, 24, 0.5, 0, [], 1, softcap=2, query_growth=0.3, growth_period=2),
    "wide": ops.Heads(18, 1, 160, 0.1, 0, turning(8), 1, True, latent=144),
    "llama": ops.Heads(8, 2, 128, 0.09, 0, turning(64), 1),
    "deepseek": ops.Heads(16, 1, 576, 0.1, 0, turning(32), 1, True, latent=512),
}


def attention(rig, heads, codec, length=200):
    """A prompt, and then a sampled token beside another prompt. The memory is full of NaN at first."""
    shape, backend = HEADS[heads], rig.backend
    backend.write(backend.array(0, (1 << 20,), "uint8"), np.full(1 << 20, 255, np.uint8))
    cache = PagedKVCache(
        backend, KEPT, KVCacheConfig(CacheShape([attention_spec(shape)], KVOptions.parse(codec)), pages=7, sequences=2)
    )
    sinks, found = rig.normal([False], shape.queries) if heads == "window" else None, []
    steps = ([(0, 0, length, 0)], [False] * length), ([(1, 0, 3, 0), (0, length, 1, 0)], [False] * 3 + [True])
    for segments, decode in steps:
        cache.reserve(segments)
        found.append(ops.export(cache.for_batch(segments).attend(0, rig.normal(decode, shape.inputs), sinks)))
    return np.vstack(found)


def compile_for(capability, block_types):
    """Nothing is launched. Prints each kernel's name, and the shared memory that it asks for."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from tightfit.ops.gpu.expert_slots import ExpertLayer
    from tightfit.ops.gpu.triton_backend import TritonBackend

    class Driver:
        get_current_device = get_current_stream = staticmethod(lambda *_: capability)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", capability, 32))

    def run(self, *arguments, warmup, **options):
        compiled = launch(self, *arguments, warmup=True, **options)
        assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
        print(compiled.name, compiled.metadata.shared)

    triton.runtime.driver.set_active(Driver())
    launch, triton.JITFunction.run = triton.JITFunction.run, run
    for format in ("zero-points", "fp8-block", "mxfp4"):
        product(Rig(TritonBackend), format)
    block_product(Rig(TritonBackend), block_types)
    rowwise(Rig(TritonBackend))
    mixture(Rig(TritonBackend), "grouped", [True])
    for heads, codec in (
        ("window", "affine4"),
        ("deepseek", "affine4"),
        ("llama", "exact"),
        ("llama", "int8"),
        ("capped", "exact"),
    ):
        attention(Rig(TritonBackend), heads, codec, 3)
    backend = Rig(TritonBackend).backend
    slots = backend.expert_slots(slot_starts=range(2500), host_starts=[0], counts=np.zeros(1), most_experts=128)
    slots.fetch(ExpertLayer(0, 128, top_k=8, largest_bytes=1 << 20), torch.zeros(8, dtype=torch.int32))


if __name__ == "__main__":
    compile_for(int(sys.argv[1]), block_types=sys.argv[2:])
