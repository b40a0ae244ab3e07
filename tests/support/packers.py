"""Writers for every quantized format. Each gives a matrix's tensors, and the values that they stand for.

A format's own library writes and decodes it where that installs beside our torch. The rest follow its description.
A bare GPU server has neither compressed-tensors nor MLX, so a test that needs one of them is skipped there.
"""

import json
import re
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def rounded(weight, bits, group, symmetric=False, act_order=False, dtype=torch.float16):
    """Unsigned codes [N, K]; scales and zero points [N, G]; each column's group; and the values."""
    columns, top = weight.shape[1], 2**bits - 1
    group_of = (torch.randperm(columns) if act_order else torch.arange(columns)) // min(group, columns)
    parts = [weight[:, group_of == number] for number in range(int(group_of.max()) + 1)]
    low, high = (torch.stack([end(part, 1) for part in parts], 1) for end in (torch.amin, torch.amax))
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).to(dtype)
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    if not symmetric:
        zeros[1::7, 0], zeros[2::7, -1] = 0, top  # the ends are where packing goes wrong
    codes = ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, top)
    return codes.long(), scales, zeros.long(), group_of.int(), (codes - zeros[:, group_of]) * scales[:, group_of]


def words(codes, bits, order=None):
    """Packs the last dimension into int32, from the low bits up."""
    runs = codes.reshape(*codes.shape[:-1], -1, 32 // bits)
    return ((runs if order is None else runs[..., order]) << torch.arange(0, 32, bits)).sum(-1).int()


def gptq(weight, bits=4, group=64, version=1, **options):
    codes, scales, zeros, group_of, values = rounded(weight, bits, group, **options)
    qzeros = words(zeros.T, bits) - (0xFFFFFFFF // (2**bits - 1) if version == 1 else 0)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_of}, values


def awq(weight, group=64):
    codes, scales, zeros, _, values = rounded(weight, 4, group)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def stacked_int4(weight):
    codes, scales, _, _, values = rounded(weight, 4, 128, symmetric=True, dtype=torch.float32)
    halves = codes.reshape(len(codes), -1, 2, 64)
    return {"qweight": (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1).byte(), "scales": scales}, values


def compressor(name, **arguments):
    """compressed-tensors' own writer of a format, and the scheme to call it with."""
    compressors = pytest.importorskip("compressed_tensors.compressors")
    quantization = pytest.importorskip("compressed_tensors.quantization")
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=quantization.QuantizationArgs(**arguments))
    return compressors.BaseCompressor.get_value_from_registry(name), scheme


def compressed(weight, bits=4, group=32, symmetric=False, act_order=False, dtype=torch.bfloat16):
    codes, scales, zeros, group_of, values = rounded(weight, bits, group, symmetric, act_order, dtype)
    group_size = min(group, weight.shape[1])
    library, scheme = compressor("pack-quantized", num_bits=bits, group_size=group_size, symmetric=symmetric)
    # The library has dropped act-order, so it sees the columns in order, and they are put back afterwards.
    in_order = values[:, group_of.argsort(stable=True)]
    state = {"weight": in_order, "weight_scale": scales.float(), "weight_zero_point": (zeros - 2 ** (bits - 1)).char()}
    tensors = library.compress(state, scheme)
    assert torch.equal(library.decompress(tensors, scheme)["weight"], in_order)
    reordered = {"weight_packed": words(codes, bits), "weight_g_idx": group_of} if act_order else {}
    return {**tensors, "weight_scale": scales, **reordered}, values


def fp8(weight, block=(128, 128), shape=None, kind="weight_scale_inv", dtype=torch.float32):
    """`shape` is that of the scales, if they are not a matrix of blocks."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], list(map(min, block, weight.shape)), ceil_mode=True)[0]
    scales = peaks / 440 * (1 + torch.rand(peaks.shape))
    scales = (scales.log2().ceil().exp2() if dtype == torch.float8_e8m0fnu else scales).to(dtype)
    each = scales.float()[torch.arange(len(weight)) // block[0]][:, torch.arange(weight.shape[1]) // block[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, kind: scales if shape is None else scales.reshape(shape)}, codes.float() * each


def mxfp4(weight):
    blocks = torch.randint(0, 256, (len(weight), weight.shape[1] // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:2], dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    return {"blocks": blocks, "scales": scales}, values


def compressed_mxfp4(weight):
    stored, _ = mxfp4(weight)
    tensors = {"weight_packed": stored["blocks"].flatten(1), "weight_scale": stored["scales"]}
    library, scheme = compressor("mxfp4-pack-quantized", **MXFP4_SCHEME, scale_dtype=torch.uint8)
    return tensors, library.decompress(tensors, scheme)["weight"].float()


def deepseek_fp4(weight):
    """DeepSeek-V4's experts, whose values come from transformers' reader of them."""
    stored, _ = mxfp4(weight)
    codes, scales = stored["blocks"].flatten(1).view(torch.int8), stored["scales"].view(torch.float8_e8m0fnu)
    values = Fp8Dequantize(None)._dequantize_one(codes, scales, output_dtype=torch.float32)
    return {"weight": codes, "scale": scales}, values


def mlx(weight, bits=4, group=64, mode="affine"):
    mx = pytest.importorskip("mlx.core")
    options = {"group_size": group, "bits": bits, "mode": mode}
    codes, *numbers = mx.quantize(mx.array(weight.half().numpy()), **options)
    wide = [each.astype(mx.float32) for each in numbers] if mode == "affine" else numbers
    values = torch.tensor(np.array(mx.dequantize(codes, *wide, **options).astype(mx.float32)))
    stored = zip(("weight", "scales", "biases"), (codes, *numbers), strict=False)
    return {kind: torch.tensor(np.array(each)) for kind, each in stored}, values


def mlx_any_width(weight):
    return mlx(weight, bits=(2, 3, 5, 6)[int(torch.randint(4, ()))], group=32)


def compressed_nvfp4(weight):
    """The library's own `decompress` rounds to bfloat16, so the values come from the two steps that it takes."""
    library, scheme = compressor("nvfp4-pack-quantized", **NVFP4_SCHEME)
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    divisor = (448 * 6 / weight.abs().max()).reshape(1)
    scales = (weight.unflatten(1, (-1, 16)).abs().amax(2) / 6 * divisor).to(torch.float8_e4m3fn).float()
    tensors = library.compress({"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}, scheme)
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape, dtype=torch.float32)
    return tensors, dequantize(codes, scales, args=scheme.weights, global_scale=divisor, dtype=torch.float32)


def modelopt_nvfp4(weight):
    """The same codes and scales, with a factor in place of the divisor, and a scale for the activations."""
    stored, values = compressed_nvfp4(weight)
    scales = {"weight_scale": stored["weight_scale"], "weight_scale_2": 1 / stored["weight_global_scale"][0]}
    return {"weight": stored["weight_packed"], **scales, "input_scale": torch.tensor(0.01)}, values


def mixed(weight):
    packers = [compressed, partial(gptq, act_order=True), awq, mlx, fp8, compressed_mxfp4, lambda w: ({"weight": w}, w)]
    return packers[int(torch.randint(len(packers), ()))](weight)


def by_method(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


def by_scheme(**weights):
    return by_method("compressed-tensors", config_groups={"group_0": {"targets": ["Linear"], "weights": weights}})


def by_mlx(**settings):
    return {"quantization": settings, "quantization_config": settings}


ALL = 1 << 20
MXFP4_SCHEME = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}
NVFP4_SCHEME = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
FP8_ROWS = partial(fp8, block=(1, ALL), kind="weight_scale", dtype=torch.bfloat16)
# The family, how a matrix is packed, and what the config says.
FORMATS = {
    "zero-points": ("deepseek_v3", compressed, by_scheme(num_bits=4, group_size=32, symmetric=False)),
    "zero-points-8": (
        "llama",
        partial(compressed, bits=8, group=ALL, dtype=torch.float32),
        by_scheme(num_bits=8, strategy="channel", symmetric=False),
    ),
    "act-order": (
        "deepseek_v3",
        partial(compressed, group=64, act_order=True),
        by_scheme(num_bits=4, group_size=64, symmetric=False, actorder="group"),
    ),
    "mlx": ("qwen3_5_text", mlx, by_mlx(bits=4, group_size=64)),
    "mlx-8": ("gemma3_text", partial(mlx, bits=8, group=32), by_mlx(bits=8, group_size=32, mode="affine")),
    "mlx-mxfp4": ("phi3", partial(mlx, group=32, mode="mxfp4"), by_mlx(bits=4, group_size=32, mode="mxfp4")),
    "mlx-widths": ("deepseek_v3", mlx_any_width, by_mlx(bits=3, group_size=32, lm_head={"bits": 6, "group_size": 32})),
    "mlx-nvfp4": ("qwen3", partial(mlx, group=16, mode="nvfp4"), by_mlx(bits=4, group_size=16, mode="nvfp4")),
    "gptq": ("llama", partial(gptq, group=96), by_method("gptq", bits=4, group_size=96)),  # the last group is short
    "gptq-v2": (
        "deepseek_v3",
        partial(gptq, version=2, act_order=True),
        by_method("gptq", bits=4, group_size=64, checkpoint_format="gptq_v2", desc_act=True),
    ),
    "gptq-8": ("qwen2", partial(gptq, bits=8, act_order=True), by_method("gptq", bits=8, group_size=64)),
    "awq": ("deepseek_v3", awq, by_method("awq", bits=4, group_size=64, version="GEMM", zero_point=True)),
    "stacked-int4": ("sarvam_mla", stacked_int4, {"quantization": {"routed_experts": {"bits": 4, "group_size": 128}}}),
    "mxfp4": ("gpt_oss", mxfp4, by_method("mxfp4")),
    "mxfp4-compressed": ("olmoe", compressed_mxfp4, by_scheme(**MXFP4_SCHEME)),
    "mxfp4-deepseek": ("llama", deepseek_fp4, by_method("fp8", scale_fmt="ue8m0", weight_block_size=[128, 128])),
    "nvfp4-compressed": ("deepseek_v3", compressed_nvfp4, by_scheme(**NVFP4_SCHEME)),
    "nvfp4-stacked": ("qwen3_moe", modelopt_nvfp4, by_method("modelopt", quant_algo="NVFP4")),
    "fp8-tensor": ("mixtral", partial(fp8, block=(ALL, ALL), shape=(), kind="weight_scale"), by_method("fp8")),
    "fp8-row": ("glm4_moe", FP8_ROWS, by_scheme(type="float", num_bits=8, strategy="channel")),
    "fp8-block": ("deepseek_v3", fp8, by_method("fp8", fmt="e4m3", weight_block_size=[128, 128])),
    "fp8-e8m0": (
        "deepseek_v3",
        partial(fp8, kind="scale", dtype=torch.float8_e8m0fnu),
        by_method("fp8", scale_fmt="ue8m0", weight_block_size=[128, 128]),
    ),
    "fp8-stacked": ("sarvam_mla", partial(FP8_ROWS, shape=-1), {}),
    "mixed": ("deepseek_v3", mixed, {}),
}
SHAPES = {"hidden_size": 128, "intermediate_size": 320, "moe_intermediate_size": 128}
HEAD_SHAPES = {
    "deepseek_v3": {"v_head_dim": 32},
    "sarvam_mla": {"v_head_dim": 32},
    "qwen3_5_text": {"linear_value_head_dim": 32},
}


def shapes(format):
    """Widths that the format's groups divide."""
    return SHAPES | HEAD_SHAPES.get(FORMATS[format][0], {"head_dim": 32})


def convert(source, out, format):
    """Writes `out` in the format, and the float32 checkpoint that it stands for as `out`-decoded."""
    torch.manual_seed(0)
    (_, packer, settings), plain = FORMATS[format], load_file(source / "model.safetensors")
    stacks = format in ("stacked-int4", "fp8-stacked", "nvfp4-stacked", "mxfp4")
    stored, decoded = dict(plain), {name: value.float() for name, value in plain.items()}
    for name in plain if not stacks else ():
        sparse = name.endswith("gate.weight") or (format[:3] != "mlx" and re.search("embed_tokens|lm_head", name))
        if plain[name].dim() == 2 and not sparse and plain[name].shape[1] % 64 == 0:
            tensors, decoded[name] = packer(decoded[name])
            del stored[name]
            stored |= {name.removesuffix("weight") + kind: value for kind, value in tensors.items()}
    for module in sorted({name.split(".experts.")[0] + ".experts" for name in plain if ".experts." in name and stacks}):
        _stack(module, packer, stored, decoded)
    config = json.loads((source / "config.json").read_text())
    for folder, tensors, extra in ((out, stored, settings), (out.with_name(f"{out.name}-decoded"), decoded, {})):
        shutil.copytree(source, folder)
        save_file(
            {name: value.contiguous().clone() for name, value in tensors.items()},
            folder / "model.safetensors",
            {"format": "pt"},
        )
        (folder / "config.json").write_text(json.dumps(config | extra))
    return out


def _stack(module, packer, stored, decoded):
    """Experts as bare tensors, with the experts as their first dimension."""
    for half, parts in (("gate_up", ("gate", "up")), ("down", ("down",))):
        if (whole := f"{module}.{half}_proj") in stored:  # gpt-oss, where plain floats are transposed
            packed = [packer(weight.T) for weight in stored.pop(whole).float()]
            decoded[whole] = torch.stack([values.T for _, values in packed])
        else:
            packed = []
            while (names := [f"{module}.{len(packed)}.{part}_proj.weight" for part in parts])[0] in stored:
                packed.append(packer(torch.cat([stored.pop(name).float() for name in names])))
                decoded |= dict(zip(names, packed[-1][1].chunk(len(names)), strict=True))
        base = f"{module}.{half}" if packer is stacked_int4 else whole
        for kind in packed[0][0]:
            is_shortened = kind == "weight" or (kind.startswith("weight") and packer is not modelopt_nvfp4)
            name = base + (kind.removeprefix("weight") if is_shortened else f"_{kind}")
            stored[name] = torch.stack([tensors[kind] for tensors, _ in packed])


def as_published(family, root):
    """A tiny checkpoint in the form that mlx-lm expects."""
    import tiny  # only here, so that the benchmarks can import this module without pytest's path

    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    fixed = {**layers, "swiglu_limit": 7.0, "rope_parameters": tiny.YARN}
    own = {
        "deepseek_v3": {"attention_bias": False},
        "gpt_oss": fixed,
        "gemma3": layers,
        "qwen2": {"use_sliding_window": False},
    }.get(family, {})
    folder = tiny.save(root / "source", family, torch.float32, hidden_size=128, intermediate_size=192, **own)
    if family == "gpt_oss":
        folder = convert(folder, root / "mxfp4", "mxfp4")
    if family == "qwen3_5_moe":
        tiny.oracle(folder).save_pretrained(folder := root / "stacked", save_original_format=False)
        shutil.copy(root / "source/tokenizer.json", folder)
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text["rope_parameters"]
    text |= {"rope_theta": rope.get("rope_theta", 1e6), "rope_scaling": rope if "factor" in rope else None}
    text |= {"qwen3_5_moe": {"full_attention_interval": 2}, "gemma3": {"sliding_window_pattern": 2}}.get(family, {})
    (folder / "config.json").write_text(json.dumps({**config, "vocab_size": tiny.VOCABULARY}))
    return folder


def save_mlx_decoded(folder, out):
    """A checkpoint by mlx-lm in float32, still in MLX's layout, and the model that MLX makes of it."""
    import mlx.core as mx
    from mlx.utils import tree_flatten
    from mlx_lm.utils import load_model

    model, config = load_model(folder)
    model.set_dtype(mx.float32)
    tensors = dict(tree_flatten(model.parameters()))
    for name, module in model.named_modules():
        if "scales" in module:
            numbers = tensors.pop(f"{name}.scales"), tensors.pop(f"{name}.biases", None)
            values = mx.dequantize(module.weight, *numbers, module.group_size, module.bits, module.mode)
            tensors[f"{name}.weight"] = values.astype(mx.float32)
    out.mkdir()
    mx.save_safetensors(str(out / "model.safetensors"), tensors, {"format": "pt"})
    (out / "config.json").write_text(json.dumps({k: v for k, v in config.items() if not k.startswith("quantization")}))
    return model
