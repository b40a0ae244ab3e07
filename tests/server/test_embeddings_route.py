"""`/v1/embeddings`, alone and beside a chat model, and the token ids that OpenAI's clients send."""

import hashlib
import json
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import openai
import pytest
import tiktoken
import tiny
from commands import tightfit as measured
from embedding_models import NORMALIZE, TEXTS, WIDTH, describe, framed_ids, save_encoder
from hypothesis import given
from hypothesis import strategies as st
from serving import serving, smallest_budget
from starlette.testclient import TestClient

import tightfit
from tightfit import TightfitError
from tightfit.engine.async_engine import AsyncEngine
from tightfit.engine.loader import open_embedding_model
from tightfit.engine.request_memory import MAX_EMBEDDING_PARSING_BYTES, estimate_embedding_parsing_bytes
from tightfit.server.access import AccessPolicy
from tightfit.server.app import build_app
from tightfit.server.limits import ServerLimits
from tightfit.text import cl100k
from tightfit.text.cl100k import Cl100kVocabulary
from tightfit.text.pre_tokenizers import PRE_TOKENIZERS

ROUTE = "/v1/embeddings"
OPENAI_CLIENT = {"User-Agent": openai.OpenAI(api_key="unused").user_agent}
# A small vocabulary in cl100k_base's place. Its single bytes are in the same order, as far as the tests need.
TOKENS = [bytes([byte]) for byte in sorted(range(256), key=lambda byte: not (33 <= byte < 127 or byte >= 161))]
TOKENS += [b"th", b"he", b"the", b" the", b"an", b"at", b"hat", b"'s", b"st"]
FILE = b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(TOKENS))
OPENAI = tiktoken.Encoding(
    "stand-in",
    pat_str=PRE_TOKENIZERS["llama3"].patterns[0],
    mergeable_ranks={token: rank for rank, token in enumerate(TOKENS)},
    special_tokens={},
)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = save_encoder(tmp_path_factory.mktemp("bert"))
    return describe(folder, NORMALIZE, settings={"prompts": {"query": "q: "}})


@pytest.fixture(scope="module")
def embed(bert):
    with tightfit.load(bert) as model:
        yield model.embed


@contextmanager
def serving_here(encoder):
    """Yields a client of a server that has only the encoder, and that runs in this process."""
    limits = ServerLimits(parallel=2, queue=2, ui=False)
    planner = limits.applied_to(tiny.planner(encoder))
    access = AccessPolicy("127.0.0.1", 0, api_keys=[], allow_no_key=False, origins=[])
    with (
        closing(AsyncEngine("bert", planner, planner.plan())) as engine,
        TestClient(build_app(engine, access, limits), "http://localhost") as http,
    ):
        yield http


@pytest.fixture(scope="module")
def client(bert):
    with pytest.MonkeyPatch.context() as patch, serving_here(bert) as http:
        patch.setattr("tightfit.server.embeddings.load_vocabulary", lambda: Cl100kVocabulary(FILE))
        yield http


def vectors(response):
    assert response.status_code == 200, response.text
    return np.array([each["embedding"] for each in response.json()["data"]], np.float32).tobytes()


def test_texts_give_the_bits_of_python(client, embed):
    response = client.post(ROUTE, json={"input": TEXTS, "model": "bert"})
    assert vectors(response) == embed(TEXTS).tobytes()
    assert response.json()["usage"]["total_tokens"] == sum(len(framed_ids(text)) for text in TEXTS)
    options = {"dimensions": 8, "prompt_name": "query"}
    assert vectors(client.post(ROUTE, json={"input": "Hi", **options})) == embed("Hi", **options).tobytes()
    assert "embed" in client.post("/v1/completions", json={"prompt": "Hi"}).json()["error"]["message"]


def test_a_text_that_is_too_long_names_the_flag_of_the_second_model(bert):
    guest = open_embedding_model(bert, tiny.planner(bert).budget, context=10, threads=1)
    with pytest.raises(TightfitError, match="larger --embedding-context, of up to 100"):
        guest.embedder.encode("a" * 9, prompt="", number=0)


def test_langchains_ids_are_openais(client, embed):
    texts = ["That's the hat.", "好 that"]
    ids = [OPENAI.encode(text) for text in texts]
    assert vectors(client.post(ROUTE, json={"input": ids, "model": "text-embedding-ada-002"})) == embed(texts).tobytes()
    named = {"input": [OPENAI.encode("Hi")], "model": "bert"}
    assert vectors(client.post(ROUTE, json=named, headers=OPENAI_CLIENT)) == embed("Hi").tobytes()
    for no_text in ([TOKENS.index(b"t"), TOKENS.index(b"h")], OPENAI.encode("好")[:1], [len(TOKENS)], [-1]):
        response = client.post(ROUTE, json={"input": no_text, "vocabulary": "cl100k_base"})
        assert "is not a text" in response.json()["error"]["message"]


def test_ids_that_are_a_text_in_both_vocabularies_are_refused(client, embed):
    framed = framed_ids("Hi")
    bare = framed[1:-1]
    for ids, headers in [(framed, {}), ([bare], {}), (bare, OPENAI_CLIENT), ([framed], OPENAI_CLIENT)]:
        response = client.post(ROUTE, json={"input": ids, "model": "bert"}, headers=headers)
        assert "could be" in response.json()["error"]["message"]
    assert vectors(client.post(ROUTE, json={"input": framed, "vocabulary": "model"})) == embed("Hi").tobytes()


def test_a_slow_download_holds_up_no_other_request_and_is_tried_again(bert, embed, monkeypatch):
    has_begun, may_fail = threading.Event(), threading.Event()

    def stall():
        has_begun.set()
        may_fail.wait(10)
        raise TightfitError("It timed out.")

    monkeypatch.setattr("tightfit.server.embeddings.load_vocabulary", stall)
    body = {"input": OPENAI.encode("Hi"), "vocabulary": "cl100k_base"}
    with serving_here(bert) as client, ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.post, ROUTE, json=body)
        assert has_begun.wait(10)
        assert vectors(client.post(ROUTE, json={"input": "Hi"})) and not waiting.done()
        may_fail.set()
        assert "timed out" in waiting.result().json()["error"]["message"]
        monkeypatch.setattr("tightfit.server.embeddings.load_vocabulary", lambda: Cl100kVocabulary(FILE))
        assert vectors(client.post(ROUTE, json=body)) == embed("Hi").tobytes()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"input": ["a", "a" * 99]}, "Input 1 has 101 tokens"),
        ({"input": "a", "dimensions": WIDTH + 1}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
        ({"input": "a", "normalize": False}, "normalize"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ({"input": "a", "model": "other"}, "no model"),
        ({"input": "\ud800"}, "UTF-8"),
        ({"input": [10**9], "vocabulary": "model"}, "token id"),
        *(({"input": bad}, "input") for bad in ([], [[]], None, 1, ["a", [1]], [1, 2.0], [True], ["a"] * 2049)),
        ({}, "input"),
        ([], "body"),
    ],
)
def test_a_bad_request_is_refused_by_name(client, body, named):
    response = client.post(ROUTE, content=json.dumps(body))
    assert response.status_code in (400, 404) and named in response.json()["error"]["message"]


@given(st.text("thaenst' 好1\n"))
def test_any_text_comes_back_from_its_ids(text):
    assert Cl100kVocabulary(FILE).decode(OPENAI.encode(text)) == text


def test_the_vocabulary_comes_from_tiktokens_cache_or_its_address_and_only_if_intact(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/vocabulary"
        monkeypatch.setattr(cl100k, "_URL", url)
        monkeypatch.setattr(cl100k, "_SHA256", hashlib.sha256(FILE).hexdigest())
        monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        cached = tmp_path / hashlib.sha1(url.encode()).hexdigest()
        cached.write_bytes(FILE[:-9])
        (tmp_path / "vocabulary").write_bytes(FILE[:-9])
        with pytest.raises(TightfitError, match="checksum"):
            cl100k.load_vocabulary()
        (tmp_path / "vocabulary").write_bytes(FILE)
        assert cl100k.load_vocabulary().decode([0]) == "!"
        site.shutdown()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(TightfitError, match="HF_HUB_OFFLINE"):
        cl100k.load_vocabulary()
    cached.write_bytes(FILE)
    assert cl100k.load_vocabulary().decode([0]) == "!"


@pytest.mark.slow
def test_two_models_keep_the_smallest_budget_under_load(checkpoints, bert, embed):
    flags = "--embedding-model", bert, "--threads", 1
    budget = smallest_budget(checkpoints("llama"), *flags)
    assert measured("plan", checkpoints("llama"), "--for", "serve", *flags, "--json").json["minimum_bytes"] == budget
    many = [f"{number} words" for number in range(2048)]
    largest = json.dumps({"input": [[257] * 280] * 1480 + [[]], "vocabulary": "model"})
    assert 0.9 < estimate_embedding_parsing_bytes(largest.encode()) / MAX_EMBEDDING_PARSING_BYTES < 1

    with serving(checkpoints("llama"), "--memory", budget, *flags) as server, ThreadPoolExecutor(8) as pool:
        assert [model.id for model in server.client.models.list()] == [server.name, str(bert)]
        create = partial(server.client.embeddings.create, model=str(bert))  # which asks for base64
        chats = [pool.submit(server.chat, max_tokens=30, extra_body={"ignore_eos": True}) for _ in range(2)]
        refusals = [pool.submit(server.http.post, ROUTE, content=largest) for _ in range(2)]
        results = list(pool.map(lambda texts: create(input=texts), [many, TEXTS, many[:300]]))
        assert [chat.result().usage.completion_tokens for chat in chats] == [30, 30]
        assert {refusal.result().status_code for refusal in refusals} == {400}
        assert np.array([each.embedding for each in results[0].data], np.float32).tobytes() == embed(many).tobytes()
        with pytest.raises(openai.NotFoundError):
            server.client.embeddings.create(model=server.name, input="Hi")
        assert server.peak() <= budget
