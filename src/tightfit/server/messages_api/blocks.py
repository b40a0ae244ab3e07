"""The messages of a request to `/v1/messages`, their content blocks, and its tools."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Tag, model_validator

from tightfit.server.block_request import AllowedCallers, ConversationBuilder, by_type, function_tool, only_tool_type
from tightfit.server.completion_bodies import Json
from tightfit.server.protocol import FailFastList, NamedFunction, ReasoningEffort, Schema, StrictModel
from tightfit.server.unsupported_fields import TEXT_ONLY

SIGNATURE_PREFIX = "tightfit-1:"
"""Begins the signature of a thinking block. If the client has asked not to be shown the reasoning, that follows."""

_MEDIA_REMEDIES = {"image": TEXT_ONLY, "document": ": put its text in a text block"}
_ROLE_OF_BLOCK = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class ClientTool(NamedFunction):
    """A tool that the client runs. With `defer_loading`, the model sees it only once a message has referred to it."""

    type: Annotated[Literal["custom"] | None, only_tool_type("custom")] = None
    description: str | None = None
    input_schema: Schema
    input_examples: FailFastList[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: AllowedCallers | None = None

    def for_engine(self) -> Json:
        lines = [self.description or ""]
        lines += [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples or ()]
        return function_tool(self.name, description="\n".join(lines), parameters=self.input_schema, strict=self.strict)


class TextBlock(StrictModel):
    """A piece of text."""

    type: Literal["text"]
    text: str


class ThinkingBlock(StrictModel):
    """Earlier reasoning."""

    type: Literal["thinking"]
    thinking: str
    signature: str | None = None

    @property
    def reasoning(self) -> str:
        if not self.thinking and self.signature and self.signature.startswith(SIGNATURE_PREFIX):
            return self.signature.removeprefix(SIGNATURE_PREFIX)
        return self.thinking


class RedactedThinkingBlock(StrictModel):
    """Reasoning that another server has encrypted, and that only its model reads."""

    type: Literal["redacted_thinking"]


class ToolUseBlock(StrictModel):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolReferenceBlock(StrictModel):
    """A deferred tool that the client's own search has found."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


_ResultPart = Annotated[
    Annotated[TextBlock, Tag("text")] | Annotated[ToolReferenceBlock, Tag("tool_reference")],
    by_type(remedies=_MEDIA_REMEDIES),
]


class ToolResultBlock(StrictModel):
    """What a call returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | FailFastList[_ResultPart] | None = None
    is_error: bool | None = None

    @property
    def parts(self) -> list[_ResultPart]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content or []

    @property
    def texts(self) -> list[str]:
        """Templates have no field for a failure, so it is told in words."""
        texts = [part.text for part in self.parts]
        return ["The tool failed.", *texts] if self.is_error else texts


class ChangedToolName(StrictModel):
    """One of the request's tools."""

    type: Literal["tool_reference"]
    name: str


class ChangedToolDefinition(StrictModel):
    """A tool that a system message defines."""

    type: Literal["tool_definition"]
    definition: ClientTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeBlock(StrictModel):
    """Gives the model a tool in the middle of a conversation, or takes one away."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        Annotated[ChangedToolName, Tag("tool_reference")] | Annotated[ChangedToolDefinition, Tag("tool_definition")],
        by_type(),
    ]


ContentBlock = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[RedactedThinkingBlock, Tag("redacted_thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[ToolChangeBlock, Tag("tool_addition")]
    | Annotated[ToolChangeBlock, Tag("tool_removal")],
    by_type(remedies=_MEDIA_REMEDIES),
]


class EffortConfig(StrictModel):
    """How long the model reasons."""

    effort: ReasoningEffort | None = None


class BlockMessage(StrictModel):
    """One message. A system message may come anywhere, may change the effort, and may hold for one turn only."""

    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[ContentBlock] = ""
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: EffortConfig | None = None

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.blocks:
            role = _ROLE_OF_BLOCK.get(block.type, self.role)
            if role != self.role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}'s")
        return self

    @property
    def blocks(self) -> list[ContentBlock]:
        return [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    def add_to(self, conversation: ConversationBuilder) -> None:
        """Adds the results first, since templates want them right after their calls."""
        for block in self.blocks:
            if isinstance(block, ToolResultBlock):
                conversation.add_result(block.tool_use_id, block.texts)
        for block in self.blocks:
            if isinstance(block, TextBlock) and (block.text or self.role != "system"):
                conversation.add_text(self.role, block.text)
            elif isinstance(block, ThinkingBlock):
                conversation.add_reasoning(block.reasoning)
            elif isinstance(block, ToolUseBlock):
                conversation.add_call(block.id, name=block.name, arguments=block.input)
