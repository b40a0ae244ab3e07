"""Turns a prompt or a chat, with its `SamplingParams`, into token ids, a sampler, a parser and perhaps a grammar."""

import sys
from array import array
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tightfit.config import NO_LIMIT, RANDOM_SEED, SamplingParams
from tightfit.engine.prompt_encoder import ANY_CONTEXT, ContextLengthError, Prompt, PromptEncoder
from tightfit.errors import TightfitError, check_integer
from tightfit.kv.eviction import KVLimit
from tightfit.runtime.sampler import Sampler
from tightfit.text import assistant_prefill, lark_grammar
from tightfit.text.chat_renderer import ChatRenderer
from tightfit.text.chat_template import Message, normalize_messages
from tightfit.text.detokenizer import CONTEXT_TOKENS, Detokenizer
from tightfit.text.grammar_builder import Grammar
from tightfit.text.output_parser import OutputParser, ParserConfig, TextParser, create_chat_parser
from tightfit.text.reasoning_budget import ReasoningBudget
from tightfit.text.structured_output import GrammarMatcher
from tightfit.text.tool_formats import HARMONY, THINK
from tightfit.text.tools import Tool, ToolPolicy

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SAMPLER_OPTIONS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "seed",
    "repetition_penalty",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
)
_PROMPT_TAIL = 100  # characters of a rendered prompt, in which to look for a reasoning mark


class Chat(NamedTuple):
    """A conversation in OpenAI's shape, which goes through the model's chat template."""

    messages: Sequence[Message]


class ProcessedInput(NamedTuple):
    """All that the engine needs to answer one prompt."""

    ids: "array[int]"
    stop_ids: Set[int]
    new_parser: Callable[[], OutputParser]
    new_matcher: Callable[[], GrammarMatcher] | None = None
    """Set if the answer must follow a grammar."""
    system_tokens: int = 0
    """The tokens that a KV limit must keep."""
    snapshot_lengths: tuple[int, ...] = ()
    """The lengths of prefixes that later requests will probably share, in ascending order."""
    grammar_prefix_tokens: int = 0
    """How many tokens of a continued message the matcher starts with."""
    default_max_tokens: int | None = None
    """The model's own limit on the answer, for a request that sets none."""
    reasoning_budget: ReasoningBudget | None = None
    grammar: Grammar | None = None
    """What `new_matcher` compiles."""

    @property
    def extra_grammar_bytes(self) -> int:
        """What a matcher takes beyond an ordinary one, if its grammar is large."""
        return self.grammar.extras.memory_bytes if self.grammar else 0

    @property
    def large_grammar_text_bytes(self) -> int:
        """What a request with a large grammar holds while it waits."""
        return sys.getsizeof(self.grammar.lark) if self.grammar and self.extra_grammar_bytes else 0


def needs_grammar(params: SamplingParams) -> bool:
    """Whether a schema, or a forced or strict tool, constrains the answer."""
    policy, _ = _parse_tools(params)
    return policy.needs_grammar


class InputProcessor:
    """Checks, renders and tokenizes a request's prompt, and builds its sampler.

    It serves one thread at a time. The parsers and matchers that it makes may run on others meanwhile.
    """

    def __init__(
        self, prompts: PromptEncoder, *, context: int, kv_limit: KVLimit | None = None, wants_snapshots: bool = True
    ) -> None:
        """Finding a chat's `snapshot_lengths` renders it several times, so that is done only if `wants_snapshots`."""
        self._prompts = prompts
        self._context = context
        self._kv_limit = kv_limit
        self._wants_snapshots = wants_snapshots

    def process(self, prompt: Prompt | Chat, params: SamplingParams) -> ProcessedInput:
        """Refuses a prompt that leaves no place in the context for an answer."""
        asked_stop_ids = {self._check_id(token_id, "stop_token_ids") for token_id in params.stop_token_ids or ()}
        stops = self._prompts.stop_strings(params.stop_strings)
        if isinstance(prompt, Chat):
            processed = self._process_chat(normalize_messages(prompt.messages), params, stops)
            # A chat's parser looks for stop strings only in content, and takes some special tokens as its own marks.
            special_tokens = self._prompts.require_tokenizer().special_tokens
            asked_stop_ids |= {special_tokens[stop] for stop in stops if stop in special_tokens}
        else:
            processed = self._process_prompt(prompt, params, stops)
        processed = processed._replace(default_max_tokens=self._prompts.generation_config.max_tokens)
        if params.ignore_eos and not processed.new_matcher:
            return processed._replace(stop_ids=asked_stop_ids)
        return processed._replace(stop_ids=processed.stop_ids | asked_stop_ids)

    def sampler(self, params: SamplingParams) -> Sampler:
        """Builds a request's sampler. Options that it leaves open take the model's defaults."""
        has_grammar = needs_grammar(params)
        if params.min_tokens and has_grammar:
            raise TightfitError("min_tokens cannot be kept under a schema or a forced tool, which decide the end.")
        defaults = self._prompts.generation_config
        if has_grammar or params.stop:  # these decide the end, whatever the model's own minimum
            params = replace(params, min_tokens=0)
        params = defaults.apply(params)

        settings: dict[str, Any] = {name: getattr(params, name) for name in _SAMPLER_OPTIONS}
        if params.seed == RANDOM_SEED:
            settings["seed"] = None
        return Sampler(
            logit_bias={self._check_id(token_id, "logit_bias"): bias for token_id, bias in params.biases.items()},
            banned_sequences=[*defaults.banned_sequences, *self._encode_bad_words(params.bad_words or ())],
            **{name: value for name, value in settings.items() if value is not None},
        )

    def check_without_grammar(self, prompt: Prompt | Chat, params: SamplingParams) -> None:
        """Refuses a prompt that is malformed or too long. It compiles no grammar, and so needs no memory for one."""
        if isinstance(prompt, Chat):
            self._prompts.encode_to_array(self.render(prompt, params), self._context, rendered=True, answer=True)
        else:
            self.process(prompt, replace(params, response_format=None))

    def count_tokens(self, prompt: str | Chat, params: SamplingParams, *, within_context: bool = True) -> int:
        """Returns a prompt's length. One that leaves no place in the context for an answer is refused.

        Without `within_context`, such a prompt is counted in pieces instead, which may add a token for each.
        """
        try:
            text = self.render(prompt, params) if isinstance(prompt, Chat) else prompt
            ids = self._prompts.encode_to_array(text, self._context, rendered=isinstance(prompt, Chat), answer=True)
        except ContextLengthError:
            if within_context:
                raise
            text = self.render_any_length(prompt, params) if isinstance(prompt, Chat) else prompt
            return self._prompts.require_tokenizer().estimate_tokens(text, ANY_CONTEXT)
        return len(ids)

    def render_any_length(self, chat: Chat, params: SamplingParams) -> str:
        """Like `render`, for a chat that will not be answered. The caller holds the memory, however long it is."""
        _, tools = _parse_tools(params)
        return self._render(normalize_messages(chat.messages), tools, params, context=ANY_CONTEXT)

    def render(self, chat: Chat, params: SamplingParams) -> str:
        """Returns the text that the model will be given for a chat. A system prompt past a KV limit is refused."""
        messages = normalize_messages(chat.messages)
        _, tools = _parse_tools(params)
        self._prompts.count_system_tokens(messages, self._context, self._kv_limit, tools, params.template_variables)
        return self._render(messages, tools, params, context=self._context)

    def _process_prompt(self, prompt: Prompt, params: SamplingParams, stops: Sequence[str]) -> ProcessedInput:
        if params.tools or params.template_variables:
            raise TightfitError("Tools, reasoning_effort and template variables need messages, not a plain prompt.")
        if params.reasoning_budget not in (None, NO_LIMIT):
            raise TightfitError("reasoning_budget needs messages, not a plain prompt.")
        prompts = self._prompts
        ids = prompts.encode_to_array(prompt, self._context, rendered=params.add_special_tokens is False, answer=True)
        new_detokenizer = partial(Detokenizer, prompts.tokenizer, stops, before=ids[-CONTEXT_TOKENS:])
        grammar = None if params.schema is None else lark_grammar.build_schema_grammar(params.schema)
        return ProcessedInput(
            ids=ids,
            stop_ids=prompts.stop_ids,
            new_parser=lambda: TextParser(new_detokenizer()),
            new_matcher=prompts.grammar_compiler.compile(grammar, prompts.stop_ids) if grammar else None,
            grammar=grammar,
            snapshot_lengths=(len(ids) - 1,) if len(ids) > 1 else (),
        )

    def _process_chat(self, messages: list[Message], params: SamplingParams, stops: Sequence[str]) -> ProcessedInput:
        prompts, context = self._prompts, self._context
        policy, tools = _parse_tools(params)
        variables = params.template_variables
        tokenizer = prompts.require_tokenizer()
        renderer = prompts.chat_renderer(tools)
        if variables.get("documents") and "documents" not in renderer.template.source:
            raise TightfitError("This model's chat template does not take documents. Put them in a message.")

        continued = _continued_message(messages, params)
        system_tokens = prompts.count_system_tokens(messages, context, self._kv_limit, tools, variables)
        text = self._render(messages, tools, params, context=context)
        _refuse_dropped_roles(messages, template=renderer.template.source, rendered=text)
        ids = prompts.encode_to_array(text, context, rendered=True, answer=True)
        snapshots = (
            prompts.snapshot_lengths(messages, text, ids, context, tools, variables) if self._wants_snapshots else ()
        )

        config = _parser_config(renderer, policy, messages, rendered=text, continued=continued)
        added_tokens = tokenizer.added_tokens
        format_stop_ids = {added_tokens[token] for token in config.tool_format.stop_tokens if token in added_tokens}
        stop_ids = prompts.stop_ids | format_stop_ids
        grammar = None
        new_matcher = None
        grammar_prefix: Sequence[int] = ()
        if policy.needs_grammar:
            grammar, grammar_prefix = self._build_grammar(config, continued)
            new_matcher = prompts.grammar_compiler.compile(grammar, stop_ids, grammar_prefix)
        if policy.schema:  # a parser asks only whether there is one, and a queue of schemas would outgrow the budget
            config = replace(config, tool_policy=policy._replace(schema={}))
        reasoning_budget = None
        if params.reasoning_budget is not None and params.reasoning_budget != NO_LIMIT:
            reasoning_budget = ReasoningBudget.for_answer(params.reasoning_budget, config, tokenizer)
        return ProcessedInput(
            ids=ids,
            stop_ids=stop_ids,
            new_parser=partial(create_chat_parser, tokenizer, config, stops),
            new_matcher=new_matcher,
            system_tokens=system_tokens,
            snapshot_lengths=snapshots,
            grammar_prefix_tokens=len(grammar_prefix),
            reasoning_budget=reasoning_budget,
            grammar=grammar,
        )

    def _render(
        self, messages: Sequence[Message], tools: Sequence[Tool], params: SamplingParams, *, context: int
    ) -> str:
        continue_final = params.continue_final_message is not False
        return self._prompts.render(messages, context, tools, params.template_variables, continue_final)

    def _build_grammar(self, config: ParserConfig, continued: Message | None) -> tuple[Grammar, Sequence[int]]:
        """Returns the answer's grammar, and the tokens of a `continued` message, which count as its beginning."""
        tokenizer = self._prompts.require_tokenizer()
        policy = config.tool_policy
        if continued is None or (config.starts_in_reasoning and config.tool_format is not HARMONY):
            return lark_grammar.build_answer_grammar(config, tokenizer.special_tokens), ()
        if policy.schema is None or policy.tools or config.starts_in_reasoning:
            raise TightfitError(
                "The assistant's last message cannot be continued under this tool_choice, strict tool or schema. "
                "Set continue_final_message to false for a new answer."
            )
        content = continued["content"]
        if content.lstrip().startswith(config.reasoning_format.opening):
            content = content.partition(config.reasoning_format.closing)[2]
        prefix = array("i", tokenizer.encode_continuation(content.lstrip()))
        return lark_grammar.build_schema_grammar(policy.schema), prefix

    def _encode_bad_words(self, words: Sequence[str]) -> list[Sequence[int]]:
        """Encodes each word with and without a space before it, as vLLM does."""
        texts = {lead + word.lstrip() for word in words if word.strip() for lead in ("", " ")}
        texts |= {word for word in words if word.isspace()}
        return [
            array("i", self._prompts.require_tokenizer().encode_continuation(text, parse_special=True))
            for text in texts
        ]

    def _check_id(self, token_id: int, option: str) -> int:
        return check_integer(f"A token id in {option}", token_id, 0, self._prompts.vocab_size - 1)


def _parse_tools(params: SamplingParams) -> tuple[ToolPolicy, list[Tool]]:
    """Returns the request's tool policy, and the tools for its prompt.

    A model that is shown tools calls them, so it is shown none if it may call none.
    """
    tools = [Tool.parse(entry) for entry in params.tools or ()]
    allows_parallel_calls = params.parallel_tool_calls is not False
    policy = ToolPolicy.parse(tools, params.tool_choice or "auto", allows_parallel_calls, params.schema)
    return policy, tools if policy.tools else []


def _refuse_dropped_roles(messages: Sequence[Message], *, template: str, rendered: str) -> None:
    """Refuses a role outside OpenAI's unless the template names it, as Llama's names `ipython`, or has written it.

    It must be one word, since punctuation could join the template's own text to spell a special token.
    """
    for role in {message["role"] for message in messages}.difference(_ROLES):
        is_rendered = role in template or role in rendered
        if not (is_rendered and role.isidentifier()):
            raise TightfitError(f"A message's role must be one of {', '.join(_ROLES)}, not {role!r:.40}.")


def _continued_message(messages: Sequence[Message], params: SamplingParams) -> Message | None:
    """Returns the message that the answer continues, unless that is empty or there is none."""
    last = messages[-1]
    can_continue = assistant_prefill.can_continue(last)
    if params.continue_final_message and not can_continue:
        raise TightfitError(
            "continue_final_message, or add_generation_prompt as false, needs a last message "
            "of the assistant's, without tool calls."
        )
    if params.continue_final_message is False or not can_continue or assistant_prefill.is_empty(last):
        return None
    return last


def _parser_config(
    renderer: ChatRenderer, policy: ToolPolicy, messages: Sequence[Message], *, rendered: str, continued: Message | None
) -> ParserConfig:
    """Works out from the prompt's end whether the answer begins inside its reasoning, or may open some."""
    reasoning_format = renderer.template.reasoning_format
    tail = rendered[-_PROMPT_TAIL:].rstrip()
    if continued:
        may_reason = False
        starts_in_reasoning = assistant_prefill.is_reasoning(continued, renderer.template)
    else:
        may_reason = reasoning_format is not None and not tail.endswith(reasoning_format.closing)
        starts_in_reasoning = reasoning_format is not None and tail.endswith(reasoning_format.opening)
    return ParserConfig(
        tool_policy=policy,
        tool_format=renderer.tool_format,
        reasoning_format=reasoning_format or THINK,
        may_reason=may_reason,
        starts_in_reasoning=starts_in_reasoning,
        earlier_calls=sum(len(message.get("tool_calls") or ()) for message in messages),
        continues_message=continued is not None,
    )
