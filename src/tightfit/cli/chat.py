"""The terminal's side of `tightfit run`: prompts in, answers out."""

import contextlib
import dataclasses
import json
import re
import sys

from tightfit.api.blueprint import Blueprint
from tightfit.api.model import Model, Options, Settings
from tightfit.api.stream import Completion, Stream
from tightfit.cli.fetching import FetchProgress
from tightfit.errors import TightfitError
from tightfit.sizes import format_size
from tightfit.text.chat_template import Message

_HELP = "/clear starts over, Ctrl-C stops an answer, Ctrl-D leaves."
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Talk:
    def __init__(self, options: Options, *, system: str | None, raw: bool, as_json: bool, plain_cache: bool) -> None:
        self._plain_cache = plain_cache
        self._settings = Settings(options)  # a bad option is refused before anything is loaded
        self._options, self._raw, self._as_json = options, raw, as_json
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        if raw and self._opening:
            raise TightfitError("--system goes through the chat template, which --raw leaves out. Use one of them.")

    def answer(self, blueprint: Blueprint, prompt: str) -> None:
        blueprint.prompts.sampler(**self._settings.sampling)  # so that a bad default is refused before loading
        chat = self._uses_template(blueprint)
        messages = [*self._opening, {"role": "user", "content": prompt}]
        text = blueprint.prompts.render(messages, blueprint.longest_context) if chat else prompt
        if chat:
            blueprint.prompts.pinned(messages, blueprint.longest_context, blueprint.kv.limit)
        plan = blueprint.plan_for(text, chat, self._settings.max_tokens)
        with FetchProgress(blueprint.checkpoint) as progress, Model(blueprint, plan) as model:
            stream = model.stream_chat(messages, **self._options) if chat else model.stream(prompt, **self._options)
            self._show(stream, model, progress)

    def converse(self, blueprint: Blueprint) -> None:
        with contextlib.suppress(ImportError):
            import readline  # gives `input` editing and history

            if sys.stdout.isatty():
                readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message

        blueprint.prompts.sampler(**self._settings.sampling)  # so that a bad default is refused before loading
        chat, messages = self._uses_template(blueprint), list(self._opening)
        with FetchProgress(blueprint.checkpoint):
            model = Model(blueprint, blueprint.plan(blueprint.context()))
        with model:
            _note(f"A context of {model.context:,} tokens. {_HELP}")
            while (line := _ask()) not in (None, "/exit"):
                if line == "/clear":
                    messages = list(self._opening)
                elif line in ("/help", "/?"):
                    _note(_HELP)
                elif line:
                    turn = [*messages, {"role": "user", "content": line}]
                    try:
                        stream = (
                            model.stream_chat(turn, **self._options) if chat else model.stream(line, **self._options)
                        )
                        with contextlib.closing(stream), FetchProgress(blueprint.checkpoint) as progress:
                            answer = self._show(stream, model, progress).text
                        messages = [*turn, {"role": "assistant", "content": answer}]
                    except KeyboardInterrupt:
                        _note("\nStopped. That turn is left out of the conversation.")
                    except TightfitError as error:
                        _note(f"tightfit: {error} /clear starts over.")

    def _uses_template(self, blueprint: Blueprint) -> bool:
        blueprint.prompts.require_tokenizer()
        if self._raw or blueprint.prompts.template or self._opening:
            return not self._raw
        _note("This model has no chat template, so it continues the text as it is.")
        return False

    def _show(self, stream: Stream, model: Model, progress: FetchProgress) -> Completion:
        if self._as_json:
            completion = stream.completion()
            progress.close()
            print(json.dumps(dataclasses.asdict(completion)), flush=True)
            return completion
        at_terminal = sys.stdout.isatty()
        for token in stream:
            text = _TERMINAL_CONTROLS.sub("", token.text) if at_terminal else token.text
            with progress.aside():
                sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "replace"))
                sys.stdout.flush()
        progress.close()
        print(flush=True)
        completion = stream.completion()
        stats = completion.stats
        figures = [
            f"prompt {stats.prompt_tokens:,} tokens at {stats.prefill_tokens_per_s:,.1f}/s",
            f"answer {stats.generated_tokens:,} at {stats.decode_tokens_per_s:,.1f}/s",
            f"peak memory {format_size(stats.peak_memory_bytes)}",
            *([f"on the GPU {format_size(size)}"] if (size := stats.peak_gpu_memory_bytes) else []),
            f"read {format_size(stats.bytes_read)}",
        ]
        if not self._plain_cache:
            figures.append(f"KV cache {format_size(stats.kv_bytes)} at {stats.kv_bits_per_value:.2f} bits")
        if stats.bytes_fetched:
            figures.append(f"fetched {format_size(stats.bytes_fetched)}")
        if stats.drafted_tokens:
            figures.append(f"guesses right {stats.accepted_tokens:,} of {stats.drafted_tokens:,}")
        if stats.expert_hit_rate is not None:
            figures.append(f"expert hits {stats.expert_hit_rate:.0%}")
        _note(f"[{' | '.join(figures)}]")
        if stats.prompt_tokens + stats.generated_tokens == model.context:
            _note(f"The answer filled the context of {model.context:,} tokens. A larger --context lets it go on.")
        return completion


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ").strip()
        print("> ", end="", file=sys.stderr, flush=True)
        return input().strip()
    except KeyboardInterrupt:
        _note("\nCtrl-D leaves.")
        return ""
    except EOFError:
        _note("")
        return None


def _note(text: str) -> None:
    print(text, file=sys.stderr)
