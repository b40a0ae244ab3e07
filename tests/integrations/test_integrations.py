import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import transformers
from packaging.version import Version

from tightfit import TightfitError, kv
from tightfit.integrations import PhaseAttention, TightfitCache, attention, phase_attention_timing, rotary
from tightfit.kv.eviction import POLICIES, merge_low_bands, salience

CACHE = "cache" if Version(transformers.__version__) >= Version("5.24") else "past_key_values"
CODECS = [
    "exact",
    "int8",
    "affine2",
    "affine3",
    "affine4",
    "affine8:group=64",
    "symmetric4",
    "codebook3",
    "rotated3",
    "sketch8/affine4",
    "sketch8:segments=2/rotated4",
    "projected16/codebook2",
    "projected16:basis=dct/exact",
    "projected16:basis=shared/symmetric3",
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    loaded = {}

    def get(family="llama", implementation="tightfit", **settings):
        if (key := (family, str(settings))) not in loaded:
            loaded[key] = tiny.oracle(tiny.save(tmp_path_factory.mktemp(family), family, **settings))
        model = loaded[key]
        model.set_attn_implementation(implementation)
        return model

    return get


class Float16Cache(transformers.DynamicCache):
    """Rounds as exact pages do, which can be enough to change a token's experts."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(keys.half().float(), values.half().float(), *args, **kwargs)


def tokens(count, batch=1):
    return torch.tensor([tiny.ids(count, seed) for seed in range(batch)])


@torch.no_grad()
def logits(model, ids, cache=None, chunks=10**6):
    return torch.cat([model(chunk, **{CACHE: cache}).logits for chunk in ids.split(chunks, 1)], 1)


def close(ours, theirs, tolerance=1e-2):
    """The default allows for exact pages being float16."""
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def attend(cache, queries, keys, values):
    mask = attention.Mask(batch_size=len(keys))
    return attention.attention(None, queries, *cache.update(keys, values, 0), mask)[0].transpose(1, 2)


def states(count, batch=2, dim=40):
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(batch, heads, count, dim).half().float() for heads in (4, 2, 2))
    return queries, (keys + 3).half().float(), values


def one_layer(dim=40):
    return transformers.LlamaConfig(num_hidden_layers=1, head_dim=dim, attn_implementation="tightfit")


def softmax_attention(queries, keys, values):
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)


@pytest.mark.parametrize("codec", CODECS)
def test_attention_on_the_codes_equals_attention_on_the_references_decoded_pages(codec, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_PAGES", 2)
    queries, keys, values = states(340)
    cache = TightfitCache(one_layer(), codec)
    ours = attend(cache, queries, keys, values)
    names, bits = (codec.split("/") * 2)[:2], []
    for position in (0, 191, 192, 255, 256, 339):
        seen = [x[:, :, : position + 1].clone() for x in (keys, values)]
        for x, name, kind in zip(seen, names, ("keys", "values"), strict=True):
            first = kv.encode_page(x[:, :, :64], name, kind=kind)
            bits.append(first.bits_per_value)
            for page in x.split(64, 2)[1:-2]:
                page[:] = torch.tensor(kv.decode_page(kv.encode_page(page, name, kind=kind, first=first)))
        close(ours[:, :, position, None], softmax_attention(queries[:, :, position, None], *seen), 1e-4)
    assert cache.kv_bits_per_value == pytest.approx(np.mean(bits))
    for decoded, expected in zip(cache.layers[0].update(keys[:, :, :1], values[:, :, :1]), seen, strict=True):
        close(decoded[:, :, :-1], expected, 1e-4)


@pytest.mark.parametrize("policy", [None, *POLICIES])
def test_neither_chunking_nor_the_batch_changes_anything(policy):
    inputs, options = states(800), {"kv_policy": policy, "kv_limit": policy and 384}
    whole = attend(TightfitCache(one_layer(), **options), *inputs)
    cache = TightfitCache(one_layer(), **options)
    chunks = zip(*(x[1:].split([1, 63, 127, 1, 1, 250, 357], 2) for x in inputs), strict=True)
    close(torch.cat([attend(cache, *chunk) for chunk in chunks], 2), whole[1:], 1e-5)


@pytest.mark.parametrize("family", rotary.FAMILIES)
def test_an_exact_cache_gives_the_models_own_logits(models, family):
    ids, expected = tokens(330), logits(models(family, "eager"), tokens(330), Float16Cache())
    for implementation in ("eager", "tightfit"):
        model = models(family, implementation)
        close(logits(model, ids, TightfitCache(model, "exact"), [200, 129, 1]), expected)


@pytest.mark.parametrize("family", rotary.FAMILIES)
def test_a_window_is_a_fresh_run_on_the_tokens_it_keeps(models, family):
    """In one layer, keys and values do not depend on what came before them."""
    settings = {"num_hidden_layers": 1, "sliding_window": 400}
    if "layer_types" in tiny.FAMILIES[family]:
        settings["layer_types"] = ["full_attention"]
    ids = tokens(600)
    kept = torch.cat([ids[:, :128], ids[:, 448:]], 1)
    expected, model = logits(models(family, "eager", **settings), kept), models(family, **settings)
    for source in (model, model.config):
        cache = TightfitCache(source, "exact", kv_limit=320, system_tokens=70)
        close(logits(model, ids, cache)[:, 576:], expected[:, 256:])


@pytest.mark.parametrize("policy", ["salient", "spectral"])
def test_a_policy_keeps_what_its_rule_says_at_places_within_the_cache(policy):
    config = one_layer()
    [frequencies] = rotary.frequencies(None, config, ["full_attention"])

    def placed(x, first=0):
        return rotary.rotate(x, first + torch.arange(x.shape[2]), frequencies)

    queries, keys, values = states(64 * 10 + 1, batch=1)
    keys[:, :, [70, 200]] *= -1  # two pages that stand out
    cache = TightfitCache(config, "exact", kv_limit=64 * 7, kv_policy=policy, kv_window=64)
    ours = attend(cache, placed(queries), placed(keys), values)[:, :, -1:]
    pages, middle = torch.cat([keys, values]).split(64, 2), []
    if policy == "salient":
        scores = [salience(page[0].mT.half().float().numpy()) for page in placed(keys).split(64, 2)]
        best = sorted(sorted(range(1, 9), key=scores.__getitem__)[-4:])
        assert {1, 3} < set(best)
        middle = [pages[index] for index in best]
    else:
        for page in pages[1:9]:
            middle.append(page)
            if len(middle) == 5:
                rows = torch.cat(middle, 2).mT.flatten(0, 2).numpy()
                middle = list(torch.tensor(merge_low_bands(rows, 128)).view(2, 2, 40, 128).mT.split(64, 2))
    table = torch.cat([pages[0], *middle, *pages[9:]], 2)
    close(ours, softmax_attention(placed(queries[:, :, -1:], table.shape[2] - 1), placed(table[:1]), table[1:]), 3e-3)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_limit_keeps_memory_flat(policy):
    cache, inputs, sizes = TightfitCache(one_layer(), kv_limit=512, kv_policy=policy), states(64), []
    for _ in range(40):
        attend(cache, *inputs)
        sizes.append(cache.kv_bytes)
    assert max(sizes[20:]) == max(sizes[:10])
    assert cache.get_seq_length() == 40 * 64
    cache.reset()
    assert (cache.kv_bytes, cache.get_seq_length()) == (0, 0)


def test_sliding_layers_free_the_pages_behind_their_window(models):
    model = models("mistral")
    cache, sizes = TightfitCache(model), []
    for _ in range(2):
        logits(model, tokens(256), cache)
        sizes.append(cache.kv_bytes)
    assert sizes[0] == sizes[1]


def test_decoding_for_ordinary_attention_agrees_with_attention_on_the_codes(models):
    results = []
    for implementation, given in [("tightfit", True), ("tightfit", False), ("sdpa", True), ("eager", False)]:
        model = models("llama", implementation, num_hidden_layers=1)
        cache = TightfitCache(model) if given else TightfitCache()
        results.append(logits(model, tokens(300), cache, [256, 43, 1])[:, 256:])
    for result in results[1:]:
        close(result, results[0], 1e-4)
    assert (results[0] - logits(model, tokens(300))[:, 256:]).abs().max() > 0.01


@pytest.mark.parametrize("implementation", ["tightfit", "sdpa"])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_takes_padding_and_beams(models, implementation, beams):
    ids, mask = tokens(252, batch=2), torch.ones(2, 252, dtype=torch.long)
    mask[1, :100] = 0
    options = {"attention_mask": mask, "max_new_tokens": 8, "do_sample": False, "num_beams": beams}
    expected, model = models("llama", "eager").generate(ids, **options), models("llama", implementation)
    assert torch.equal(model.generate(ids, past_key_values=TightfitCache(model, "exact"), **options), expected)
    assert torch.equal(model.generate(ids, **options), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv": "affine5"}, "There are: exact"),
        ({"kv": "auto"}, "must name a codec"),
        ({"kv": "sketch16"}, "keys only"),
        ({"kv_limit": 256, "system_tokens": 200}, "too small for the system prompt"),
        ({"model": "affine4"}, "model or its config"),
        ({"model": None, "kv_limit": 256}, "rotary frequencies"),
        ({"model": transformers.GPT2Config(), "kv_limit": 256}, "gpt2's positions"),
        ({"model": transformers.DeepseekV3Config()}, "latent attention"),
        ({"model": transformers.Qwen3_5TextConfig()}, "linear_attention"),
        ({"model": transformers.T5Config()}, "encoder-decoder"),
        (
            {
                "model": transformers.LlamaConfig(rope_parameters={"rope_type": "dynamic", "factor": 2.0}),
                "kv_limit": 256,
            },
            "dynamic RoPE",
        ),
    ],
)
def test_bad_options_and_other_architectures_are_refused(options, message):
    with pytest.raises(TightfitError, match=message):
        TightfitCache(**{"model": one_layer(), **options})


def test_what_cannot_be_done_is_refused_by_name(models):
    def refused(message, model, cache, **options):
        with pytest.raises(TightfitError, match=message):
            model.generate(tokens(20), max_new_tokens=2, **{CACHE: cache}, **options)

    model = models()
    refused("padding", model, TightfitCache(model, kv_limit=256), attention_mask=(torch.arange(20) > 3)[None].long())
    refused("take tokens back", model, TightfitCache(model), prompt_lookup_num_tokens=3)
    refused("set_attn_implementation", models("llama", "sdpa"), TightfitCache(model, kv_limit=256))
    refused("recurrent", models("qwen3_5_text", "sdpa"), TightfitCache())
    refused("needs a TightfitCache", models("gpt_oss"), None)
    queries, keys, values = states(70)
    everything = attention.Mask(batch_size=2, mask_function=transformers.masking_utils.bidirectional_mask_function)
    for message, mask in {"looks ahead": everything, "ready-made": torch.ones(2, 1, 70, 70)}.items():
        with pytest.raises(TightfitError, match=message):
            attention.attention(None, queries, *TightfitCache(one_layer()).update(keys, values, 0), mask)


def test_a_missing_extra_gives_the_install_line():
    program = """
import sys, importlib, tightfit, tightfit.integrations as it
sys.modules["torch"] = None
timing = "tightfit.integrations.phase_attention_timing"
for use in (lambda: it.TightfitCache, lambda: it.PhaseAttention, lambda: importlib.import_module(timing)):
    try:
        use()
    except tightfit.TightfitError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.count("pip install 'torch>=2.11' 'transformers") == 3


def stepped(layer, x, state=None):
    outputs = []
    for token in x.unbind(1):
        output, state = layer.step(token, state)
        outputs.append(output)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize("chunk", [1, 64, 500])
def test_the_chunked_and_recurrent_forms_agree(chunk):
    torch.manual_seed(0)
    layer, x = PhaseAttention(48, 4, chunk), torch.randn(2, 150, 48, requires_grad=True)
    head, state = layer(x[:, :37])
    tail, state = layer(x[:, 37:], state)
    chunked, (recurrent, last) = torch.cat([head, tail], 1), stepped(layer, x)
    close(chunked, recurrent, 1e-4)
    close(state, last, 1e-4)
    close(*(torch.autograd.grad(output.square().sum(), x)[0] for output in (chunked, recurrent)), 1e-3)


@torch.inference_mode()
def test_the_state_is_as_small_and_as_right_after_128000_tokens():
    torch.manual_seed(0)
    layer, x = PhaseAttention(8, 2, chunk=256), torch.randn(1, 128_000, 8) + 1
    output, state = layer(x)
    assert state.nbytes == layer(x[:, :1])[1].nbytes == 2 * 2 * 4 * 8
    assert output.isfinite().all()
    # The slowest head has forgotten the first half, and nothing else tells where in a text it is.
    close(stepped(layer, x[:, -100:], layer(x[:, 64_001:-100])[1])[0], output[:, -100:], 1e-3)


def test_phase_attention_keeps_its_precision_under_16_bit_weights():
    torch.manual_seed(0)
    layer, x = PhaseAttention(32, 2), torch.randn(1, 300, 32)
    expected = layer(x)[0]
    with torch.autocast("cpu", torch.bfloat16):
        close(layer(x)[0].float(), expected, 0.05)
    close(stepped(layer.bfloat16(), x.bfloat16())[0].float(), expected, 0.05)


def test_phase_attention_names_a_wrong_shape():
    with pytest.raises(TightfitError, match="multiple of twice the heads"):
        PhaseAttention(12, 4)
    with pytest.raises(TightfitError, match=r"\[batch, tokens, 8\]"):
        PhaseAttention(8, 2)(torch.zeros(3, 8))
    with pytest.raises(TightfitError, match="The state must be"):
        PhaseAttention(8, 2).step(torch.zeros(3, 8), torch.zeros(1, 2, 2, 4))


def test_the_profile_measures_only_what_fits():
    rows = phase_attention_timing.profile([100, 700, 2000], 1, phase_attention_timing.SCRATCH_BYTES + 2_000_000)
    assert [(row["context"], row["attention"]) for row in rows[:2]] == [(100, "phase"), (100, "standard")]
    assert [row["state_bytes"] for row in rows] == [65536, 204_800, 65536, 1_433_600, 65536, None]
    assert [bool(row["prefill_seconds"]) for row in rows] == [True, True, True, False, True, False]
    assert [bool(row["seconds_per_token"]) for row in rows] == [True] * 5 + [False]
