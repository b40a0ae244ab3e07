"""The terminal's side of `tightfit run`: it sends a conversation to the model, and prints each answer as it comes."""

import json
import shutil
import sys
from contextlib import closing

from tightfit.cli.chat.conversation import Conversation
from tightfit.cli.chat.highlighting import Highlighter
from tightfit.cli.chat.markdown import MarkdownStream
from tightfit.cli.chat.saved_chats import ResumedChat, SavedChat
from tightfit.cli.status_note import StatusNote
from tightfit.cli.terminal_text import DIM, note, supports_styles, write, write_unfiltered
from tightfit.config import SamplingParams
from tightfit.engine.chat_window import FittedChat, describe_drop, describe_full_context, fit_chat
from tightfit.engine.engine import Engine
from tightfit.engine.incremental_json import encode_incrementally
from tightfit.engine.input_processor import Chat, InputProcessor, needs_grammar
from tightfit.engine.memory_planner import MemoryPlanner
from tightfit.engine.resident_budget import with_highlighting
from tightfit.engine.stream import Completion, Stats, Stream, Token
from tightfit.errors import TightfitError
from tightfit.kv.options import EXACT_KV
from tightfit.sizes import format_size
from tightfit.text.chat_template import Message


class TerminalChat:
    """The answer goes to standard output. Reasoning and statistics go to standard error."""

    def __init__(
        self,
        planner: MemoryPlanner,
        params: SamplingParams,
        *,
        system: str | None,
        raw: bool,
        as_json: bool,
        plain: bool = False,
        saved: SavedChat | None = None,
    ) -> None:
        """Checks the options against the model, and reads the `saved` conversation, before any weight is loaded."""
        planner.spec.require_generation()
        planner.prompts.require_tokenizer()
        self._inputs = InputProcessor(planner.prompts, context=planner.max_context, kv_limit=planner.kv.limit)
        self._inputs.sampler(params)

        self._uses_template = not raw and (planner.prompts.expects_chat or system is not None)
        if saved:
            self.require_template("--chat")
        if not raw and not self._uses_template:
            note("This model has no chat template, so it continues the text as it is.")
        if self._uses_template:
            planner.prompts.chat_renderer()  # which refuses a model that lacks its template
        else:
            self._inputs.check_without_grammar([0], params)  # which refuses the options that need a template

        if needs_grammar(params):
            planner = planner.with_grammars(1)
        is_prose = self._uses_template and not as_json and params.response_format is None
        self._renders_markdown = is_prose and not plain and supports_styles(sys.stdout)
        # Colours must not raise the smallest budget, so code has none in a budget that is close to it.
        with_colours = with_highlighting(planner)
        self._has_colours = self._renders_markdown and with_colours.fits(planner.context())
        self._highlighter: Highlighter | None = None
        self._planner = with_colours if self._has_colours else planner
        self._context = planner.context()  # which the colours must not change either
        self._params = params
        self._as_json = as_json

        self.conversation = Conversation(model=planner.spec.name, system=system)
        self.resumed: ResumedChat | None = None
        if saved:
            self.resumed = self.conversation.resume(saved, context=self._context)
            if system is not None:
                self.conversation.set_system(system)

    def require_template(self, feature: str) -> None:
        if not self._uses_template:
            raise TightfitError(f"{feature} needs a chat template. Without one, each text is continued on its own.")

    def load_engine(self, prompt: str | None) -> Engine:
        """Loads the model for a chat, or for this one prompt unless that is too long."""
        if prompt is None or self.conversation.turns:  # earlier turns are dropped until the prompt fits
            plan = self._planner.plan(self._context)
        else:
            text = self._inputs.render(self._chat(prompt), self._params) if self._uses_template else prompt
            max_tokens = self._params.max_tokens
            plan = self._planner.plan_for_prompt(text, rendered=self._uses_template, max_tokens=max_tokens)
            if needs_grammar(self._params):  # the plan has memory for it, so a bad schema can be refused before loading
                self._inputs.process(self._chat(prompt) if self._uses_template else prompt, self._params)
        engine = Engine(self._planner, self._planner.enlarge(plan))
        if self._has_colours:
            self._highlighter = Highlighter(engine.loans)
        return engine

    def print_answer(self, engine: Engine, prompt: str, status: StatusNote, *, is_last: bool = False) -> list[Message]:
        """Prints the answer to one more message, and returns both. It returns nothing if nothing will need them."""
        messages, dropped_turns = self._fit_chat(engine, prompt)
        status.task = engine.generate(Chat(messages) if self._uses_template else prompt, self._params)
        with closing(Stream(engine, status.task)) as stream:
            if dropped_turns:
                dropped_messages = len(self._chat(prompt).messages) - len(messages)
                self.conversation.drop_oldest(dropped_messages)  # even if this answer is stopped
                note(describe_drop(dropped_turns, context=engine.plan.context))
            if not self._as_json:
                printer = _TokenPrinter(status, self._markdown_stream())
                for token in stream:
                    printer.print(token)
                printer.finish()
            completion = stream.summary()
        status.close()
        if self._as_json:
            sys.stdout.writelines(encode_incrementally(stream.json_fields(), json.JSONEncoder()))
            print(flush=True)
        else:
            self._print_ending(completion)
        if completion.filled_context:
            note(describe_full_context(engine.plan.context, model_limit=self._planner.spec.decoder.max_context))
        is_kept = self._uses_template and (self.conversation.saved or not is_last)
        return [messages[-1], stream.message()] if is_kept else []

    def _markdown_stream(self) -> MarkdownStream | None:
        if not self._renders_markdown:
            return None
        return MarkdownStream(columns=shutil.get_terminal_size().columns, highlighter=self._highlighter)

    def _chat(self, prompt: str) -> Chat:
        return Chat([*self.conversation.messages, {"role": "user", "content": prompt}])

    def _fit_chat(self, engine: Engine, prompt: str) -> FittedChat:
        chat = self._chat(prompt)
        if not self.conversation.turns:  # there is no turn to drop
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
        note(f"[{' | '.join(_figures(completion.stats, show_kv=self._planner.kv != EXACT_KV))}]")


class _TokenPrinter:
    """Prints one answer's tokens, through `markdown` if there is one, and keeps the status line out of their way."""

    def __init__(self, status: StatusNote, markdown: MarkdownStream | None) -> None:
        self._status = status
        self._markdown = markdown
        self._is_reasoning = False

    def print(self, token: Token) -> None:
        with self._status.paused():
            if token.reasoning:
                write(sys.stderr, token.reasoning, DIM)
                self._is_reasoning = True
            if token.text and self._is_reasoning:
                note("\n")
                self._is_reasoning = False
            if self._markdown:
                write_unfiltered(sys.stdout, self._markdown.feed(token.text))
            else:
                write(sys.stdout, token.text)

    def finish(self) -> None:
        if self._markdown:
            with self._status.paused():
                write_unfiltered(sys.stdout, self._markdown.finish())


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
