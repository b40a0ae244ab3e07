"""The KV codecs: the numpy reference, and the kernels against it, on every instruction set that this CPU runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import MACHINES, seeds

import tightfit
from tightfit import TightfitError, kv
from tightfit.kv.cache_shape import PageShape
from tightfit.kv.codecs import EXACT, CodecPair
from tightfit.kv.eviction import merge_low_bands
from tightfit.kv.options import KVOptions
from tightfit.ops import _native as native

GRIDS = [
    *(f"{family}{bits}" for family in ("affine", "symmetric") for bits in (2, 3, 4, 8)),
    *(f"{family}{bits}" for family in ("codebook", "rotated") for bits in (2, 3, 4)),
    *("exact", "int8", "affine4:group=64", "codebook4:group=128", "rotated3:group=256"),
]
KEYS_ONLY = ["sketch5", "sketch4:segments=4", "projected6", "projected3:basis=dct", "projected7:basis=shared"]
dims, textures = st.integers(7, 140), st.sampled_from(["plain", "constant rows", "outliers", "biased", "zeros"])
some = settings(max_examples=12)


def numbers(rng, texture, *shape):
    x = rng.standard_normal(shape, np.float32)
    if texture == "constant rows":
        x[..., ::2, :] = x[..., ::2, :1]
    if texture == "outliers":
        x[rng.random(shape) < 0.01] *= 200
    return x * (texture != "zeros") + (texture == "biased") * 300 * (rng.random(shape[-1]) < 0.1).astype(np.float32)


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def close(ours, theirs, size):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-4 * np.abs(size).max() + 1e-7)


@pytest.mark.parametrize("codec", GRIDS + KEYS_ONLY)
@some
@given(dims, st.integers(1, 64), textures, seeds)
def test_the_reference_attends_as_its_decoded_pages_do(codec, dim, last, texture, rng):
    keys, values = ([numbers(rng, texture, 2, count, dim) for count in (64, last)] for _ in range(2))
    keys = [kv.encode_page(page, codec) for page in keys]
    values = [kv.encode_page(page, codec if codec in GRIDS else "affine4", kind="values") for page in values]
    k, v = (np.concatenate([kv.decode_page(page) for page in pages], 1).astype(float) for pages in (keys, values))
    q, w = rng.normal(size=(2, 3, dim)) / 10, rng.random((3, 64))
    close(kv.score(keys[1], q), q @ k[:, 64:].mT, k)
    close(kv.mix(values[0], w), w @ v[:, :64], v)
    close(kv.attend(q, keys, values), softmax(q @ k.mT / dim**0.5) @ v, v)
    close(kv.attend(q[0, 0], keys, values)[0], kv.attend(q, keys, values)[0, 0], v)


@pytest.mark.parametrize("name", [*GRIDS, *(f"{each}/rotated3" for each in KEYS_ONLY), "exact/affine3", "int8/exact"])
@some
@given(dims, st.integers(1, 4), st.integers(1, 40), textures, st.booleans(), st.integers(0, 150), seeds)
def test_the_kernels_attend_as_the_decoded_pages_do(name, dim, sharing, tokens, texture, latent, window, rng):
    """Two encoded pages with an exact one between, turned by their shifts, and then a partial page."""
    pair = CodecPair.parse(name)
    latent = (dim - 4) * (latent and pair.keys == pair.values)
    heads = native.Heads(2 * sharing, 2, dim, 0.02, window, [0.3, 0.01], 1.0, latent=latent)
    shapes = [PageShape(2, dim, latent > 0, each) for each in (EXACT, pair)]
    pools = [np.full((2, 2, shape.dtype.itemsize), 0xFF, np.uint8) for shape in shapes]
    table, old = [(1, 1, 0), (0, 0, 500), (1, 0, 70_000), (0, 1, 9)], {"keys": [], "values": []}
    shared = shapes[1].layouts["keys"].shared_basis(numbers(rng, "plain", 2, dim, 64))
    for encoded, slot, _ in table[:3]:
        for half, layout in shapes[encoded].layouts.items():
            records = pools[encoded][slot].view(shapes[encoded].dtype)[:, 0][half]
            basis = shared if encoded and half == "keys" else None
            layout.encode(numbers(rng, texture, 2, 64, dim).mT.copy(), records, basis)
            old[half].append(layout.decode(records, basis).mT)
    qkv = rng.standard_normal((tokens, heads.inputs), np.float32)

    def turned(x, positions):
        x, angles = x.astype(float), np.multiply.outer(positions, np.float32([0.3, 0.01]).astype(float))
        points = (x[..., latent : latent + 2] + 1j * x[..., latent + 2 : latent + 4]) * np.exp(1j * angles)
        x[..., latent : latent + 4] = np.concatenate([points.real, points.imag], -1)
        return x

    q, k, v = np.split(qkv.reshape(tokens, -1, dim).swapaxes(0, 1), [2 * sharing, 2 * sharing + 2])
    places, shifts = 192 + np.arange(tokens), np.repeat([shift for *_, shift in table], 64)[: 192 + tokens]
    keys = np.concatenate([*old["keys"], turned(k, places + 9).astype(np.float16)], 1).repeat(sharing, 0)
    values = keys[..., :latent] if latent else np.concatenate([*old["values"], v], 1).repeat(sharing, 0)
    scores, back = turned(q, places) @ turned(keys, -shifts).mT * 0.02, places[:, None] - np.arange(192 + tokens)
    scores[:, (back < 0) | (back >= (window or 999))] = -np.inf
    expected = (softmax(scores) @ values).swapaxes(0, 1).reshape(tokens, -1)

    pages = native.Pages(heads, *pools, *shapes[1].codings_with(shared), np.array(table, np.int32))
    phases = native.Phases((np.arange(tokens) >= rng.integers(tokens)).tolist())
    for one, three in MACHINES.values():
        (whole, apart), rows = np.empty((2, *expected.shape), np.float32), native.Rows(qkv.copy())
        three.attention(native.Rows(qkv.copy()), phases, [(pages, 0, tokens, 192)], native.Rows(whole))
        for token in range(tokens):
            one.attention(rows, phases, [(pages, token, 1, 192 + token)], native.Rows(apart))
        close(whole, expected, 3 * values)
        assert np.array_equal(whole, apart)


@pytest.mark.parametrize("name", [each for each in GRIDS if each.startswith(("affine", "symmetric", "int"))])
@some
@given(dims, textures, st.sampled_from([1, 1e-3, 1e-6, 300, 1e5]), seeds)
def test_the_native_encoder_gives_the_references_bytes(name, dim, texture, size, rng):
    exact, encoded = (PageShape(3, dim, False, each) for each in (EXACT, CodecPair.parse(name)))
    page, (ours, theirs) = np.zeros(3, exact.dtype), np.zeros((2, 3), encoded.dtype)
    pools = (each.view(np.uint8).reshape(1, 3, -1) for each in (page, ours))
    pages = native.Pages(native.Heads(3, 3, dim, 1, 0, [], 1), *pools, *encoded.codings, np.zeros((1, 3), np.int32))
    for half, layout in encoded.layouts.items():
        exact.layouts[half].encode(size * numbers(rng, texture, 3, 64, dim).mT, page[half])
        error = layout.encode(exact.layouts[half].decode(page[half]), theirs[half])
        machine = next(iter(MACHINES.values()))[1]
        assert machine.encode_evenly(pages, 0, layout.is_keys, ours.view(np.uint8)) == pytest.approx(error, rel=1e-4)
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(
    ("codec", "bits", "error"),
    [
        ("exact", 16, 1e-7),
        ("int8", 8.375, 5e-5),
        ("affine4", 4.875, 0.007),
        ("affine4:group=64", 4.5, 0.009),
        ("affine2", 2.875, 0.16),
        ("symmetric4", 4.625, 0.009),
        ("codebook3", 3.1875, 0.04),
        ("rotated3", 3.375, 0.036),
    ],
)
def test_each_codec_has_its_size_and_its_error(codec, bits, error):
    x = np.random.default_rng(0).standard_normal((4, 64, 64), np.float32)
    pages = [tightfit.kv.encode_page(x, codec, kind=kind) for kind in ("keys", "values")]
    assert sum(page.bits_per_value for page in pages) / 2 == bits == 8 * sum(p.nbytes for p in pages) / (2 * x.size)
    assert all(np.square(kv.decode_page(page) - x).mean() < error for page in pages)
    biased = (x + np.arange(64) * 5).astype(np.float16)  # which cost keys nothing
    assert np.square(kv.decode_page(kv.encode_page(biased, codec)) - biased).mean() < 1.1 * error


@pytest.mark.parametrize("codec", ["sketch4", "sketch4:segments=2", "projected4:basis=shared", "projected48"])
def test_a_basis_that_spans_the_keys_loses_nothing(codec):
    rng = np.random.default_rng(0)
    first, later = rng.normal(size=(2, 64, 4)) @ rng.normal(size=(4, 48)) + rng.normal(size=48)
    page = kv.encode_page(later, codec, first=kv.encode_page(first, codec))
    assert np.square(kv.decode_page(page) - later).mean() < 1e-4


@pytest.mark.parametrize("codec", GRIDS + KEYS_ONLY)
@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e9])
def test_extreme_sizes_stay_finite(codec, size):
    x = size * np.random.default_rng(0).standard_normal((64, 40))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        assert np.abs(kv.decode_page(kv.encode_page(x, codec))).max() < 100 * min(size, 65504) + 1e-4


@given(st.integers(1, 40), st.integers(0, 60), seeds)
def test_merging_keeps_the_lowest_bands(bands, more, rng):
    amplitudes = rng.normal(size=(20, bands + more))

    def signal(count):
        return amplitudes[:, :count] @ np.cos(np.pi / count * np.outer(range(count), np.arange(count) + 0.5))

    np.testing.assert_allclose(
        merge_low_bands(signal(bands + more).astype(np.float32), bands), signal(bands), atol=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["affine5"], r"no KV codec 'affine5'\. There are: exact, int8, affine2\|3\|4\|8"),
        ([""], "no KV codec"),
        (["affine4/"], "no KV codec"),
        (["affine4:grop=64"], r"no option 'grop=64'\. It takes group=32\|64"),
        (["projected8:basis=fft/int8"], r"basis=hadamard\|dct\|shared"),
        (["int8:group=64"], "It takes none"),
        (["sketch16"], "for keys only.*sketch16/affine4"),
        (["affine4/projected8"], "for keys only"),
        (["auto:kl=0"], "It takes kl=NATS"),
        ([None, 1024, "h2o"], "There are: window, salient, spectral"),
        ([None, None, "salient"], "Add --kv-limit"),
        ([None, 1024, "window", None, 64], "for --kv-policy spectral"),
        ([None, 512, None, 500], "a window of 512 tokens.*--kv-limit 640 or more"),
        ([None, 512, "spectral", 64, 512], "--kv-limit 704 or more"),
    ],
)
def test_bad_options_list_the_good_ones(arguments, message):
    with pytest.raises(TightfitError, match=message):
        KVOptions.parse(*arguments)


def test_names_as_people_type_them():
    assert str(KVOptions.parse(" Sketch16:Segments = 2 / AFFINE4 ").codecs[0]) == "sketch16:segments=2/affine4"


@pytest.mark.parametrize("x", [np.ones(8), np.ones((65, 8)), np.ones((0, 8)), np.full((2, 8), np.nan)])
def test_what_is_not_a_page(x):
    with pytest.raises(TightfitError, match="A page"):
        kv.encode_page(x)
