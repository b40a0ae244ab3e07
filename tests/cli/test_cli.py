"""The command line, in processes of its own."""

import json
import os
import pty
import signal
import subprocess

import pytest
import tiny
from commands import TIGHTFIT, forked, tightfit

SHORT = ("--max-tokens", 8, "--ignore-eos", "--seed", 3)


def test_results_go_to_standard_output_and_statistics_to_standard_error(llama):
    whole, plain = tightfit("run", llama, "Hi", *SHORT, "--json").json, tightfit("run", llama, "Hi", *SHORT)
    assert plain.out == whole["text"] + "\n" and "peak memory" in plain.err
    assert (len(whole["token_ids"]), whole["finish_reason"]) == (8, "length")
    names = {"prompt_tokens", "prefill_tokens_per_s", "decode_tokens_per_s", "peak_memory_bytes", "bytes_read"}
    assert all(whole["stats"][name] > 0 for name in names) and whole["stats"]["expert_hit_rate"] is None


def test_standard_input_is_the_prompt_however_it_was_saved(llama):
    expected = forked("run", llama, "a\nb", *SHORT, "--raw", "--json").json
    piped = tightfit("run", llama, *SHORT, "--raw", "--json", stdin=b"\xef\xbb\xbfa\r\nb\r\n\r\n").json
    assert (piped["token_ids"], piped["stats"]["prompt_tokens"]) == (expected["token_ids"], 3)


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["Hi", "--memory", "20MB"], b"", "smallest that works"),
        (["Hi", "--memory", "2 gigs"], b"", "not a size"),
        (["x" * 100, "--context", 64], b"", "context holds 64"),
        (["x" * 1100], b"", "context holds 1,024"),
        (["Hi", "--top-p", 2], b"", "top_p"),
        (["Hi", "--raw", "--system", "x"], b"", "--raw"),
        ([], b" \n", "empty"),
        ([], "Hi".encode("utf-16"), "UTF-8"),
        ([], b"x" * 3_000_000, "longer than the limit"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(llama, arguments, stdin, message):
    assert message in tightfit("run", llama, *arguments, stdin=stdin).refusal


@pytest.mark.parametrize("context", [[], ["--context", 1024]], ids=str)
def test_run_keeps_exactly_the_minimum_that_plan_prints(context, tmp_path):
    tiny.save(tmp_path, "mixtral", hidden_size=512, intermediate_size=2048, num_hidden_layers=4)
    plan = tightfit("plan", tmp_path, *context, "--json").json
    minimum = plan["minimum_bytes"]
    assert plan["fits"] and plan["read_bytes_per_token"] == 0 and minimum < plan["weight_bytes"]
    assert f"--memory {minimum // 10**6}MB" in tightfit("plan", tmp_path, *context).out
    assert not tightfit("plan", tmp_path, *context, "--memory", minimum - 1, "--json").json["fits"]
    ran = tightfit("run", tmp_path, "x" * 300, *context, *SHORT, "--memory", minimum, "--json")
    assert ran.peak <= minimum
    assert ran.json["stats"]["peak_memory_bytes"] == pytest.approx(ran.peak, rel=0.02)


def test_the_shorter_context_that_a_refusal_offers_works(llama):
    tiny.edit_json(llama / "config.json", max_position_embeddings=65536)
    arguments = ("run", llama, "x" * 400, "--seed", 0, "--json")
    *_, context, _, memory = tightfit(*arguments, "--memory", "9MB").refusal.rstrip(".\n").split()
    assert tightfit(*arguments, "--context", context, "--memory", memory).json["stats"]["prompt_tokens"] > 400


def test_output_that_cannot_be_written(llama):
    with open("/dev/full", "w") as full:
        ran = subprocess.run([*TIGHTFIT, "run", llama, "Hi"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (1, "tightfit: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("options", [(), ("--calibration", tiny.LICENCE, "--calibration-tokens", 512, "--rank", 4)])
@pytest.mark.slow
def test_quantize_keeps_its_minimum(options, tmp_path):
    source = tiny.save(tmp_path / "source", "mixtral", hidden_size=512, intermediate_size=2048, num_hidden_layers=2)
    arguments = "quantize", source, tmp_path / "out", *options, "--min-expert-tokens", 1, "--memory"
    minimum = tightfit(*arguments, "1MB").refusal.split()[-1].rstrip(".")
    ran = tightfit(*arguments, minimum)
    assert ran.status == 0 and ran.peak <= int(minimum.removesuffix("MB")) * 10**6
    assert len(forked("run", tmp_path / "out", "Hi", *SHORT, "--json").json["token_ids"]) == 8


def test_help_imports_no_engine_and_running_imports_no_torch(llama):
    def imported(*arguments):
        lines = tightfit(*arguments, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).err.splitlines()
        return {line.rpartition("|")[2].strip() for line in lines}

    assert {"typer", "numpy", "rich", "torch"} & imported("--help") == {"typer"}
    assert {"numpy", "torch", "transformers", "huggingface_hub"} & imported("run", llama, "Hi", *SHORT) == {"numpy"}


def typed_into_chat(model, lines, *flags):
    """Returns the answers, as JSON, and the standard error."""
    keyboard, terminal = pty.openpty()
    command = [*TIGHTFIT, "run", model, "--ignore-eos", "--json", *map(str, flags)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as chat:
        os.write(keyboard, "\n".join([*lines, "/exit\n"]).encode())
        out, err = chat.communicate(timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert chat.returncode == 0, err
    return [json.loads(line) for line in out.splitlines()], err


def test_chat_at_a_terminal(llama):
    answers, err = typed_into_chat(llama, ["one", "", "two", "x" * 2000, "six", "/clear", "one"], "--max-tokens", 1)
    first, second, after_refusal, cleared = (answer["stats"]["prompt_tokens"] for answer in answers)
    assert first == cleared < second < after_refusal
    assert "even without the earlier turns" in err and "context holds" in err and "dropped" not in err


def test_a_chat_drops_its_oldest_turns_and_keeps_the_system_prompt(llama):
    system = "s" * 70
    lines = [letter * 30 for letter in "abcdefghijk"]
    answers, err = typed_into_chat(llama, lines, "--max-tokens", 1, "--context", 512, "--system", system)
    prompts, cached = ([answer["stats"][name] for answer in answers] for name in ("prompt_tokens", "cached_tokens"))
    (drop,) = (turn for turn in range(1, len(lines)) if prompts[turn] < prompts[turn - 1])
    assert err.count("To fit the context of 512 tokens, the 5 oldest turns were dropped.") == 1
    assert cached[drop] >= 64 and cached[drop + 1] >= prompts[drop] - 1
    assert not any(answer["filled_context"] for answer in answers)


@pytest.mark.parametrize(("max_tokens", "is_filled"), [(62, False), (63, True)])
def test_a_full_context_is_told_apart_from_max_tokens(llama, max_tokens, is_filled):
    ran = forked("run", llama, "Hi", "--raw", "--ignore-eos", "--context", 64, "--max-tokens", max_tokens, "--json")
    assert (len(ran.json["token_ids"]), ran.json["finish_reason"]) == (62, "length")
    assert ran.json["filled_context"] == ("filled the context of 64 tokens" in ran.err) == is_filled


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_stopping_in_mid_answer_is_quiet(how, tmp_path):
    tiny.save(tmp_path, "llama", max_position_embeddings=30_000)
    command = [*TIGHTFIT, "run", tmp_path, "Hi", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as run:
        run.stdout.read(1)
        run.send_signal(signal.SIGINT) if how == "interrupt" else run.stdout.close()
        assert run.wait(timeout=30) != 0
        assert not run.stderr.read().strip()
