"""The terminal's side of `tightfit run`: it keeps the conversation, and prints each answer as it comes."""

import json
import re
import sys
from contextlib import closing, suppress
from typing import TextIO

from tightfit.cli.status_note import StatusNote
from tightfit.config import SamplingParams
from tightfit.engine.chat_window import FittedChat, describe_drop, describe_full_context, fit_chat
from tightfit.engine.engine import Engine
from tightfit.engine.incremental_json import encode_incrementally
from tightfit.engine.input_processor import Chat, InputProcessor, needs_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.prompt_encoder import ContextLengthError
from tightfit.engine.stream import Completion, Stats, Stream
from tightfit.errors import TightfitError
from tightfit.kv.options import EXACT_KV
from tightfit.sizes import format_size
from tightfit.text.chat_template import Message

_HELP = "/clear starts over, Ctrl-C stops an answer, Ctrl-D leaves."
_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIM, _NORMAL = "\x1b[2m", "\x1b[0m"


class TerminalChat:
    """The answer goes to standard output. Reasoning and statistics go to standard error."""

    def __init__(
        self, planner: MemoryPlanner, params: SamplingParams, *, system: str | None, raw: bool, as_json: bool
    ) -> None:
        """Checks the options against the model, before any weight is loaded."""
        planner.spec.require_generation()
        planner.prompts.require_tokenizer()
        self._inputs = InputProcessor(planner.prompts, context=planner.max_context, kv_limit=planner.kv.limit)
        self._inputs.sampler(params)

        if needs_grammar(params):
            planner = planner.with_grammars(1)
        self._planner = planner
        self._params = params
        self._as_json = as_json
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._messages = list(self._opening)
        self._uses_template = not raw and bool(planner.prompts.expects_chat or self._opening)
        if not raw and not self._uses_template:
            _note("This model has no chat template, so it continues the text as it is.")
        if self._uses_template:
            planner.prompts.chat_renderer()  # which refuses a model that lacks its template
        else:
            self._inputs.check_without_grammar([0], params)  # which refuses the options that need a template

    def load_engine(self, prompt: str) -> Engine:
        """Loads the model for this one prompt, unless that is too long."""
        text = self._inputs.render(self._chat(prompt), self._params) if self._uses_template else prompt
        plan = self._planner.plan_for_prompt(text, rendered=self._uses_template, max_tokens=self._params.max_tokens)
        if needs_grammar(self._params):  # the plan has memory for it, so a bad schema can be refused before loading
            self._inputs.process(self._chat(prompt) if self._uses_template else prompt, self._params)
        return Engine(self._planner, self._planner.enlarge(plan))

    def answer(self, engine: Engine, prompt: str, status: StatusNote, *, is_last: bool = False) -> None:
        """Prints the answer to one more message. Unless it `is_last`, both are added to the conversation."""
        messages, dropped_turns = self._fit_chat(engine, prompt)
        status.task = engine.generate(Chat(messages) if self._uses_template else prompt, self._params)
        with closing(Stream(engine, status.task)) as stream:
            if dropped_turns:
                self._messages = messages[:-1]  # even if this answer is stopped
                _note(describe_drop(dropped_turns, context=engine.plan.context))
            is_reasoning = False
            for token in () if self._as_json else stream:
                with status.paused():
                    if token.reasoning:
                        _write(sys.stderr, token.reasoning, dim=True)
                        is_reasoning = True
                    if token.text and is_reasoning:
                        _note("\n")
                        is_reasoning = False
                    _write(sys.stdout, token.text)
            completion = stream.summary()
        status.close()
        if self._as_json:
            sys.stdout.writelines(encode_incrementally(stream.json_fields(), json.JSONEncoder()))
            print(flush=True)
        else:
            self._print_ending(completion)
        if completion.filled_context:
            _note(describe_full_context(engine.plan.context, model_limit=self._planner.spec.decoder.max_context))
        if self._uses_template and not is_last:
            self._messages = [*messages, stream.message()]

    def converse(self) -> None:
        """Answers each line that is typed, until the input ends."""
        with suppress(ImportError):
            import readline  # gives `input` editing and history

            if sys.stdout.isatty():
                readline.parse_and_bind("set enable-bracketed-paste on")  # so that pasted lines are one message
        checkpoint = self._planner.spec.checkpoint
        with StatusNote(checkpoint):
            engine = Engine(self._planner, self._planner.enlarge(self._planner.plan()))
        with closing(engine):
            _note(f"A context of {engine.plan.context:,} tokens. {_HELP}")
            while (line := _read_line()) not in (None, "/exit"):
                if line == "/clear":
                    self._messages = list(self._opening)
                elif line in ("/help", "/?"):
                    _note(_HELP)
                elif line:
                    try:
                        with StatusNote(checkpoint) as status:
                            self.answer(engine, line, status)
                    except KeyboardInterrupt:
                        _note("\nStopped. That turn is left out of the conversation.")
                    except ContextLengthError as error:
                        _note(f"tightfit: {error} That message is left out of the conversation.")
                    except TightfitError as error:
                        _note(f"tightfit: {error} /clear starts over.")

    def _chat(self, prompt: str) -> Chat:
        return Chat([*self._messages, {"role": "user", "content": prompt}])

    def _fit_chat(self, engine: Engine, prompt: str) -> FittedChat:
        chat = self._chat(prompt)
        if self._messages == self._opening:  # there is no turn to drop
            return FittedChat(list(chat.messages))
        with engine.encoding(chat, self._params.tools):
            return fit_chat(
                chat.messages,
                lambda messages: engine.inputs.count_tokens(Chat(messages), self._params),
                context=engine.plan.context,
                max_tokens=self._params.max_tokens,
            )

    def _print_ending(self, completion: Completion) -> None:
        """Ends the answer's line, and prints each tool call as a line of JSON and then the statistics."""
        if completion.text or not completion.tool_calls:
            print(flush=True)
        for call in completion.tool_calls:
            function = call["function"]
            print(json.dumps({"name": function["name"], "arguments": json.loads(function["arguments"])}), flush=True)
        _note(f"[{' | '.join(_figures(completion.stats, show_kv=self._planner.kv != EXACT_KV))}]")


def _figures(stats: Stats, *, show_kv: bool) -> list[str]:
    cached = f", {stats.cached_tokens:,} cached and the rest" if stats.cached_tokens else ""
    figures = [
        f"prompt {stats.prompt_tokens:,} tokens{cached} at {stats.prefill_tokens_per_s:,.1f}/s",
        f"answer {stats.generated_tokens:,} at {stats.decode_tokens_per_s:,.1f}/s",
        f"peak memory {format_size(stats.peak_memory_bytes)}",
    ]
    if stats.peak_gpu_memory_bytes:
        figures.append(f"on the GPU {format_size(stats.peak_gpu_memory_bytes)}")
    figures.append(f"read {format_size(stats.bytes_read)}")
    if show_kv:
        figures.append(f"KV cache {format_size(stats.kv_bytes)} at {stats.kv_bits_per_value:.2f} bits")
    if stats.bytes_fetched:
        figures.append(f"fetched {format_size(stats.bytes_fetched)}")
    if stats.drafted_tokens:
        figures.append(f"draft tokens accepted {stats.accepted_tokens:,} of {stats.drafted_tokens:,}")
    if stats.expert_hit_rate is not None:
        figures.append(f"expert hits {stats.expert_hit_rate:.0%}")
    return figures


def _write(stream: TextIO, text: str, *, dim: bool = False) -> None:
    """Writes the model's text at once. A terminal gets none of its control characters."""
    if stream.isatty():
        text = _TERMINAL_CONTROLS.sub("", text)
        text = f"{_DIM}{text}{_NORMAL}" if dim else text
    stream.buffer.write(text.encode(stream.encoding, "replace"))
    stream.flush()


def _read_line() -> str | None:
    """Returns the next message, or None at the end of the input."""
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
