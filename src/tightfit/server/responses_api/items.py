"""The items of a request's `input`: messages, earlier reasoning, function calls and their outputs."""

from typing import Annotated, Literal

from pydantic import Tag

from tightfit.server.block_request import ConversationBuilder, by_type
from tightfit.server.protocol import FailFastList, StrictModel
from tightfit.server.responses_api.tools import qualified_name
from tightfit.server.unsupported_fields import TEXT_ONLY

NOT_STORED = ": tightfit stores no responses. Send the whole conversation in input, with store as false"


class ResponseTextPart(StrictModel):
    """A piece of an item's text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class ResponseRefusalPart(StrictModel):
    """What another server's model said when it refused."""

    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


_ContentPart = Annotated[
    Annotated[ResponseTextPart, Tag("input_text")]
    | Annotated[ResponseTextPart, Tag("output_text")]
    | Annotated[ResponseRefusalPart, Tag("refusal")],
    by_type(remedies=dict.fromkeys(("input_image", "input_file", "input_audio"), TEXT_ONLY)),
]
_Content = str | FailFastList[_ContentPart]


def _texts(content: _Content) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class MessageItem(StrictModel):
    """A message."""

    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def add_to(self, conversation: ConversationBuilder) -> None:
        for text in _texts(self.content):
            conversation.add_text(self.role, text)


class ReasoningItem(StrictModel):
    """Earlier reasoning. Its `encrypted_content` can only come from another server, whose model alone reads it."""

    type: Literal["reasoning"]
    summary: FailFastList[ResponseTextPart] | None = None
    content: FailFastList[ResponseTextPart] | None = None

    def add_to(self, conversation: ConversationBuilder) -> None:
        for part in self.content or self.summary or ():
            conversation.add_reasoning(part.text)


class FunctionCallItem(StrictModel):
    """An earlier call, with its arguments as JSON text."""

    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_call(self.call_id, name=qualified_name(self.name, self.namespace), arguments=self.arguments)


class FunctionOutputItem(StrictModel):
    """What a call returned."""

    type: Literal["function_call_output"]
    call_id: str
    output: _Content

    def add_to(self, conversation: ConversationBuilder) -> None:
        conversation.add_result(self.call_id, _texts(self.output))


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionOutputItem, Tag("function_call_output")],
    by_type(default="message", remedies={"item_reference": NOT_STORED}),
]
