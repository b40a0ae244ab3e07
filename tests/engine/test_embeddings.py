"""Encoders match transformers, and embeddings are what a model's sentence-transformers files say."""

import json
import shutil
from array import array
from contextlib import closing

import numpy as np
import pytest
import tiny
import torch
import transformers
from embedding_models import (
    ENCODERS,
    END,
    NORMALIZE,
    PAD,
    POSITIONS,
    TEXTS,
    WIDTH,
    describe,
    framed_ids,
    oracle_states,
    save_encoder,
)
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

import tightfit
from tightfit import CheckpointError, TightfitError
from tightfit.engine.embedding import texts as texts_module
from tightfit.engine.embedding.task import EmbeddingTask
from tightfit.engine.engine import Engine
from tightfit.engine.prompt_encoder import ContextLengthError

POOLINGS = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0).values,
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: torch.arange(1.0, len(states) + 1) @ states / sum(range(len(states) + 1)),
    "lasttoken": lambda states: states[-1],
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def states(original):
    return oracle_states(original, map(framed_ids, TEXTS))


@pytest.fixture
def bert(original, tmp_path):
    """A copy to change."""
    return shutil.copytree(original, tmp_path / "bert")


def embed(folder, texts=TEXTS, *, load=None, **options):
    with tightfit.load(folder, **load or {}) as model:
        return model.embed(texts, **options)


def assert_close(ours, theirs, tolerance=2e-4):
    np.testing.assert_allclose(ours, torch.stack(list(theirs)).numpy(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("maker", [transformers.AutoModel, transformers.AutoModelForMaskedLM])
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_matches_transformers(family, maker, tmp_path):
    folder = save_encoder(tmp_path, family, maker)
    longest = POSITIONS if family == "bert" else POSITIONS - PAD - 1
    texts = [[token for token in tiny.ids(200) if token != PAD][:longest], [7, PAD, 9, PAD, PAD, 11], [3]]
    with tightfit.load(folder) as model:
        assert model.context == longest
        for ids, expected in zip(texts, oracle_states(folder, texts), strict=True):
            assert_close(model.hidden_states(ids), expected)
        assert_close(model.embed(texts), [each.mean(0) for each in oracle_states(folder, texts)])
        with pytest.raises(CheckpointError, match="embed"):
            model.generate("Hi")


def test_the_first_berts_names_are_read_and_an_unknown_tensor_is_refused(bert, original):
    tensors = load_file(bert / "model.safetensors")
    tensors = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensors[name] for name in tensors
    }
    tensors["embeddings.position_ids"] = torch.arange(POSITIONS)[None]
    save_file(tensors, bert / "model.safetensors")
    assert embed(bert).tobytes() == embed(original).tobytes()
    save_file(
        tensors | {"encoder.layer.0.attention.self.distance_embedding.weight": torch.ones(3)},
        bert / "model.safetensors",
    )
    with pytest.raises(CheckpointError, match="distance_embedding"):
        tightfit.load(bert)


def test_an_embedding_has_the_same_bits_at_any_budget_and_beside_any_texts(tmp_path, monkeypatch):
    folder = describe(save_encoder(tmp_path, intermediate_size=16384), NORMALIZE)
    expected = np.stack([embed(folder, text, load={"threads": 2}) for text in TEXTS[:2]])
    planner = tiny.planner(folder, threads=1)
    plan = planner.arena_planner.plan(planner.arena_planner.minimum(POSITIONS), POSITIONS)
    assert plan.ring_bytes
    monkeypatch.setattr(texts_module, "_GROUP_BYTES", 1000)
    with tiny.model_with(planner, plan) as model:
        vectors = model.embed(TEXTS * 3)
    assert vectors[:2].tobytes() == vectors[10:12].tobytes() == expected.tobytes()


def test_a_step_has_no_more_tokens_than_the_engine_allows_unless_it_has_one_text(original):
    planner = tiny.planner(original)
    with closing(Engine(planner, planner.plan(), step_tokens=50)) as engine:
        vectors = []
        for lengths in ([20, 20, 20, 20], [90]):
            texts = [array("i", [7] * length) for length in lengths]
            engine.submit(EmbeddingTask(engine, texts, on_embedding=vectors.append))
        counts = []
        while engine.step():
            counts.append(len(vectors))
    assert counts == [2, 3, 5]


def test_every_pooling_mode_in_both_spellings(bert, states):
    expected = [torch.cat([pool(each) for pool in POOLINGS.values()]) for each in states]
    assert_close(embed(describe(bert, pooling={"pooling_mode": list(POOLINGS)})), expected, 1e-3)
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    assert_close(embed(describe(bert, pooling=flags)), [torch.cat([each[0], each[-1]]) for each in states])


def test_dense_modules_normalizing_and_dimensions(bert, states):
    first, bias, second = torch.randn(24, WIDTH) / 8, torch.randn(24), torch.randn(10, 24).bfloat16()
    identity = {"out_features": 10, "bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
    modules = [("Dense", {"out_features": 24}, {"linear.weight": first, "linear.bias": bias})]
    modules += [("Dropout", {"dropout": 0.5}, None), ("Dense", identity, {"linear.weight": second}), NORMALIZE]
    vectors = torch.stack([second.float() @ torch.tanh(first @ each.mean(0) + bias) for each in states])
    normalize = torch.nn.functional.normalize

    assert_close(embed(describe(bert, *modules)), normalize(vectors))
    assert_close(embed(bert, dimensions=4), normalize(vectors[:, :4]))
    assert_close(embed(describe(bert, *modules, settings={"truncate_dim": 6})), normalize(vectors)[:, :6])
    with pytest.raises(TightfitError, match="dimensions"):
        embed(bert, dimensions=11)


def test_prompts_and_lower_case(bert, original):
    settings = {"prompts": {"query": "q: ", "document": "d: "}, "default_prompt_name": "document"}
    describe(bert, settings=settings, transformer={"do_lower_case": True})
    with tightfit.load(bert) as model:
        vectors = [model.embed("Hi"), model.embed("Hi", prompt_name="query"), model.embed("Hi", prompt="")]
        with pytest.raises(TightfitError, match="query, document"):
            model.embed("Hi", prompt_name="passage")
    assert np.stack(vectors).tobytes() == embed(original, ["d: hi", "q: hi", "hi"]).tobytes()

    describe(bert, settings=settings, pooling={"include_prompt": False})
    assert_close(embed(bert, ["Hi"]), [oracle_states(bert, [framed_ids("d: Hi")])[0][4:].mean(0)])


@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_a_decoder_is_pooled_as_its_files_say_and_still_generates(llama, mode):
    with pytest.raises(CheckpointError, match=r"no modules\.json"):
        embed(llama)
    tiny.edit_json(llama / "tokenizer_config.json", add_eos_token=True)
    describe(llama, NORMALIZE, pooling={"pooling_mode": mode})
    texts = [*TEXTS, "long " * 150] * 4
    ids = [[*tiny.byte_tokenizer().encode(text).ids, END] for text in texts[:6]]
    expected = torch.nn.functional.normalize(torch.stack([POOLINGS[mode](each) for each in oracle_states(llama, ids)]))
    with tightfit.load(llama) as model:
        vectors = model.embed(texts)
        assert len(model.generate("Hi", max_tokens=2, ignore_eos=True).token_ids) == 2
    assert_close(vectors[:6], expected, 5e-3)
    planner = tiny.planner(llama)
    with tiny.model_with(planner, tiny.tightest_plan(planner, 1024)) as model:
        assert model.embed(texts[:6]).tobytes() == vectors[-6:].tobytes()


def test_a_text_that_is_too_long_is_refused_before_any_is_computed_and_a_context_moves_the_limit(bert, monkeypatch):
    describe(bert, transformer={"max_seq_length": 20})
    monkeypatch.setattr(texts_module, "_GROUP_BYTES", 1)
    with tightfit.load(bert) as model:
        monkeypatch.setattr(model._engine, "run", None)
        with pytest.raises(ContextLengthError, match=r"Input 2 has 21 tokens, and this model embeds 20 tokens"):
            model.embed(["a", "a" * 18, "a" * 19])
        with pytest.raises(ContextLengthError, match="characters"):
            model.embed(["a" * 10_000])
        assert model.embed([]).shape == (0, WIDTH)
        for bad in ([[]], [None], [[-1]], [b"a"], [bytearray(b"a")], [{5: 1}], iter("a"), {"a"}):
            with pytest.raises(TightfitError):
                model.embed(bad)
    assert embed(bert, ["a" * 19], load={"context": 21}).shape == (1, WIDTH)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "quick_gelu"}, "hidden_act"),
        ("sentence_bert_config.json", {"tokenizer_args": {"padding_side": "left"}}, "tokenizer_args"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default_prompt_name"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", {"word_embedding_dimension": 3}, "word_embedding_dimension"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "activation_function"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"bias": True}, "linear.bias"),
        ("modules.json", {"type": "sentence_transformers.models.LSTM"}, "LSTM"),
        ("modules.json", {"type": "custom_st.Dense"}, "No code from a checkpoint"),
        ("modules.json", {"path": "../2_Dense"}, "inside the checkpoint"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(bert, file, changes, named):
    describe(bert, ("Dense", {"out_features": 2, "bias": False}, {"linear.weight": torch.ones(2, WIDTH)}))
    values = json.loads((bert / file).read_text())
    (values[-1] if file == "modules.json" else values).update(changes)
    (bert / file).write_text(json.dumps(values))
    with pytest.raises(CheckpointError, match=named):
        embed(bert)


@pytest.mark.parametrize("option", [{"kv": "affine4"}, {"kv_limit": 256}, {"draft": "lookup"}, {"prompt_cache": "1GB"}])
def test_an_encoder_refuses_the_options_of_generation(original, option):
    with pytest.raises(TightfitError, match="is an encoder"):
        tightfit.load(original, **option)


def test_quantize_refuses_an_encoder(original, quantize, tmp_path):
    with pytest.raises(TightfitError, match="is an encoder"):
        quantize(original, tmp_path / "out")


@pytest.mark.slow
def test_a_cluster_gives_the_same_bits(tmp_path):
    folder = save_encoder(tmp_path, max_position_embeddings=400)
    texts = [*TEXTS, "a" * 390]
    assert embed(folder, texts, load={"cluster": "local:2"}).tobytes() == embed(folder, texts).tobytes()


def test_the_gpu_back_end_agrees(original, states):
    assert_close(embed(original, load={"device": "stand-in"}), [each.mean(0) for each in states], 1e-2)


@pytest.mark.real
def test_a_published_model_matches_transformers():
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    folder = snapshot_download(repo, allow_patterns=["*.json", "model.safetensors"])
    texts = [*TEXTS, tiny.LICENCE.read_text()[:1200]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    means = torch.stack([each.mean(0) for each in oracle_states(folder, tokenizer(texts).input_ids)])
    cosines = (embed(repo, texts) * torch.nn.functional.normalize(means).numpy()).sum(axis=1)
    assert cosines.min() > 0.9999
