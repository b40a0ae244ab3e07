"""`tightfit bench`."""

import random
from array import array

import pytest
import tiny
from commands import tightfit as command

from tightfit import TightfitError
from tightfit.jobs.bench import haystack
from tightfit.jobs.bench.context_lengths import parse_contexts
from tightfit.jobs.bench.job import KVCacheBenchmark, caches_to_compare


def test_every_cache_at_every_length_inside_the_smallest_budget(checkpoints, tmp_path):
    arguments = "bench", checkpoints("llama"), "--contexts", "1024, 128", "--plot", tmp_path / "a.svg", "--memory"
    minimum = command(*arguments, "1MB").refusal.split()[-1].rstrip(".")
    ran = command(*arguments, minimum, "--json")
    rows = {(row["context"], row["cache"]): row for row in ran.json["results"]}
    names = "exact", "int8", "affine4", "rotated3", "window 512", "salient 512", "spectral 512"
    assert list(rows) == [(context, name) for context in (128, 1024) for name in names]
    exact, *others = (rows[1024, name] for name in names)
    assert exact["kl"] == 0 < others[0]["kl"] < others[1]["kl"] < others[2]["kl"] < others[3]["kl"]
    assert all(row["kv_bytes"] < exact["kv_bytes"] and 0.5 < row["cosine"] < 1 for row in others)
    assert {rows[128, name]["kv_bits_per_value"] for name in names} == {16} and others[2]["kv_bits_per_value"] < 5
    assert list(exact["needle_recall"]) == ["10", "30", "50", "70", "90"]
    assert 0 < exact["prefill_seconds"] < exact["first_token_seconds"]
    assert max(row["peak_memory_bytes"] for row in rows.values()) <= int(minimum.removesuffix("MB")) * 10**6 >= ran.peak
    assert b"Needles recalled" in (tmp_path / "a.svg").read_bytes()


@pytest.mark.slow
def test_the_tables(checkpoints):
    table, notes = command("bench", checkpoints("llama"), "--contexts", "192 193", "--kv", "Int8").out.split("\n\n")
    assert [line.split()[:2] for line in table.splitlines()[:3]] == [
        ["Context", "Cache"],
        ["192", "exact"],
        ["192", "int8"],
    ]
    assert notes.startswith("At 192 tokens, nothing is compressed or dropped yet.\nA codec begins after 192 tokens")
    lines = command("bench", "--phase", "--contexts", "100,300").out.splitlines()
    assert [line.split()[:2] for line in lines[1:]] == [
        [n, kind] for n in ("100", "300") for kind in ("phase", "standard")
    ]


def test_needles_lie_at_their_depths(checkpoints):
    tokenizer = tiny.planner(checkpoints("llama")).prompts.tokenizer
    text = haystack.build(array("i", tokenizer.encode("." * 5100)), tokenizer, 5000, 64, seed=0)
    prompt = tokenizer.decode(text.prompt)
    assert (len(text.prompt), len(text.continuation), len(text.needles)) == (5000, 64, 5)
    for depth, question, answer in text.needles:
        assert prompt.index(tokenizer.decode(question + answer)) / 50 == pytest.approx(depth, abs=1)


@pytest.mark.parametrize("text", ["", "12a", "-5", "8", "9" * 5000, "128," * 40])
def test_bad_contexts(text):
    with pytest.raises(TightfitError, match="context"):
        parse_contexts(text)


@pytest.mark.parametrize(
    ("text", "lengths"),
    [
        ("32,768", [32768]),
        ("8,192", [8192]),
        ("128,000", [128000]),
        ("1,048,576", [1048576]),
        ("4,096, 16,384; 512", [512, 4096, 16384]),
        ("32, 768", [32, 768]),
        ("128,512", [128, 512]),
        ("64,512", [64, 512]),
        ("100,300", [100, 300]),
        ("128,256,512,", [128, 256, 512]),
        ("17,1000 , 17", [17, 1000]),
    ],
)
def test_a_comma_separates_lengths_or_thousands(text, lengths):
    assert parse_contexts(text) == lengths


@pytest.mark.parametrize("text", ["32,767", "512,32,768", "4,096,8,192", "32,768,512"])
def test_a_comma_that_could_do_either_gets_a_question(text):
    with pytest.raises(TightfitError, match="one length or two"):
        parse_contexts(text)


def test_lengths_with_spaces_between_them_are_never_joined():
    generator = random.Random(0)
    for _ in range(500):
        lengths = [generator.randint(16, 10 ** generator.randint(2, 6)) for _ in range(generator.randint(1, 5))]
        assert parse_contexts(generator.choice([" ", ", ", ";"]).join(map(str, lengths))) == sorted(set(lengths))


def test_what_cannot_be_measured(checkpoints):
    model = tiny.planner(checkpoints("llama"))
    asked = caches_to_compare(spec=model.spec)
    with pytest.raises(TightfitError, match="model's limit of 1,024"):
        KVCacheBenchmark(model, [2048], asked)
    with pytest.raises(TightfitError, match="contexts and repeats need 21,280"):
        KVCacheBenchmark(model, [1000], asked, tiny.LICENCE, repeats=20)


def test_the_default_leaves_out_policies_for_a_model_that_cannot_evict(checkpoints):
    spec = tiny.planner(checkpoints("deepseek_v32")).spec
    assert list(caches_to_compare(spec=spec)) == ["exact", "int8", "affine4", "rotated3"]
