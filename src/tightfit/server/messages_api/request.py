"""The body of a request to `/v1/messages`, and its translation for the engine."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from tightfit.config import SamplingParams, thinking_variables
from tightfit.engine.input_processor import Chat
from tightfit.engine.prefix_cache_scope import cache_scope
from tightfit.server.block_request import BlockRequest, ConversationBuilder
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.messages_api.blocks import (
    BlockMessage,
    ChangedToolDefinition,
    ClientTool,
    EffortConfig,
    TextBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
)
from tightfit.server.protocol import FailFastList, ReasoningTokens, Schema, StopString, StrictModel
from tightfit.server.unsupported_fields import unsupported_error

_NOT_HOSTED = ": tightfit runs no hosted tools"
_NOT_STORED = ": tightfit stores no conversations. Send all the messages"
_SHORTEN_MESSAGES = ": shorten the conversation in the client"
# The remedy for each field that is refused unless it is null or empty.
_REFUSED_FIELDS = {
    "mcp_servers": _NOT_HOSTED,
    "container": _NOT_HOSTED,
    "thread": _NOT_STORED,
    "resumption": _NOT_STORED,
    "compaction": _SHORTEN_MESSAGES,
    "fallbacks": ": this server has one model",
    "instructions": " here: use system",
    "output_format": ": use output_config.format",
}
# Claude Code's first system block is for Anthropic's accounts. It varies, so no cached prefix would ever match.
_BILLING_BLOCK = re.compile(r"x-anthropic-billing-header:.*\s*")
# Claude Code's `user_id` also names the session, and one user's sessions should share their long system prompt.
_SESSION_ID = re.compile(r'"session_id":"[^"]*"')


class MessagesThinking(StrictModel):
    """Whether the model reasons, and for how many tokens. `adaptive` leaves that to the server's defaults."""

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: ReasoningTokens | None = None
    display: str | None = None


class MessagesToolChoice(StrictModel):
    """Whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def for_engine(self) -> str | Json:
        if self.type == "tool":
            if self.name is None:
                raise ApiError(400, "A tool_choice of the type 'tool' needs the tool's name.", param="tool_choice")
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class MessagesOutputFormat(StrictModel):
    """The schema that the answer's text must fit."""

    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class MessagesOutputConfig(EffortConfig):
    """The `output_config` field."""

    format: MessagesOutputFormat | None = None
    task_budget: Any = None


class ContextEdit(StrictModel):
    """A rule by which the server would shorten the conversation."""

    type: str
    keep: Any = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(StrictModel):
    """The `context_management` field. Claude Code sends one that keeps everything."""

    edits: FailFastList[ContextEdit] | None = None


class MessagesMetadata(StrictModel):
    """Who the request is for. Requests for different users share no cached prefix."""

    user_id: str | None = None


class MessagesRequest(BlockRequest):
    """A request to `/v1/messages` or `/v1/messages/count_tokens`."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}]}
    )

    messages: Annotated[FailFastList[BlockMessage], Field(min_length=1)]
    system: str | FailFastList[TextBlock] | None = None
    stop_sequences: Annotated[FailFastList[StopString], Field(max_length=16)] | None = None
    tools: FailFastList[ClientTool] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: MessagesThinking | None = None
    output_config: MessagesOutputConfig | None = None
    context_management: ContextManagement | None = None
    metadata: MessagesMetadata | None = None

    @model_validator(mode="after")
    def _refuse_hosted_features(self) -> Self:
        self._refuse_extras(_REFUSED_FIELDS)
        if self.stop:
            raise unsupported_error("stop", " here: use stop_sequences")
        if self.reasoning_budget is not None:
            raise unsupported_error("reasoning_budget", " here: use thinking.budget_tokens")
        if self.output_config and self.output_config.task_budget:
            raise unsupported_error("output_config.task_budget", ": use max_tokens")
        edits = self.context_management.edits if self.context_management else None
        for edit in edits or ():
            if not edit.changes_nothing:
                raise unsupported_error(f"context_management.{edit.type:.60}", _SHORTEN_MESSAGES)
        return self

    @property
    def hides_reasoning(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def cache_scope(self, api_key: str | None) -> bytes:
        scope = super().cache_scope(api_key)
        if self.metadata is None or self.metadata.user_id is None:
            return scope
        return cache_scope(scope.hex(), user=_SESSION_ID.sub("", self.metadata.user_id))

    def chat(self) -> Chat:
        conversation = ConversationBuilder()
        system_texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system or ()]
        for text in system_texts:
            if text and not _BILLING_BLOCK.fullmatch(text):
                conversation.add_text("system", text)
        last_user = max((index for index, message in enumerate(self.messages) if message.role == "user"), default=0)
        for index, message in enumerate(self.messages):
            if message.clear_at != "next_user_message" or index >= last_user:
                message.add_to(conversation)
        return conversation.build()

    def sampling_params(self) -> SamplingParams:
        output_format = self.output_config.format if self.output_config else None
        choice = self.tool_choice or MessagesToolChoice(type="auto")
        thinking = self.thinking or MessagesThinking(type="adaptive")
        variables = {} if thinking.type == "adaptive" else thinking_variables(enabled=thinking.type == "enabled")
        params = self._params_with_schema(
            output_format.definition if output_format else None, field="output_config.format"
        )
        return replace(
            params,
            stop=[stop for stop in self.stop_sequences or () if stop] or None,
            tools=[tool.for_engine() for tool in self._visible_tools()],
            tool_choice=choice.for_engine(),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort=None if thinking.type == "disabled" else self._effort(),
            reasoning_budget=thinking.budget_tokens,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
        )

    def _effort(self) -> str | None:
        """Returns the effort that was set last: by the request, or by one of its system messages."""
        configs = [self.output_config, *(message.output_config for message in self.messages)]
        return next((config.effort for config in reversed(configs) if config and config.effort), None)

    def _visible_tools(self) -> list[ClientTool]:
        """Returns the tools that the model has at the end of the conversation.

        Those that it gained on the way come last, so that the others' part of the prompt stays cached.
        """
        tools = {tool.name: tool for tool in self.tools or ()}
        if len(tools) < len(self.tools or ()):
            raise ApiError(400, "Two tools have the same name. Rename one of them.", param="tools")
        is_visible = {name: True for name, tool in tools.items() if not tool.defer_loading}
        for block in (block for message in self.messages for block in message.blocks):
            if isinstance(block, ToolResultBlock):
                is_visible |= {part.tool_name: True for part in block.parts if isinstance(part, ToolReferenceBlock)}
            elif isinstance(block, ToolChangeBlock):
                if isinstance(block.tool, ChangedToolDefinition):
                    tools[block.tool.name] = block.tool.definition
                is_visible[block.tool.name] = block.type == "tool_addition"
        return [tools[name] for name in is_visible if is_visible[name] and name in tools]
