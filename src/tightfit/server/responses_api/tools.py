"""A request's `tools` and `tool_choice`. The model sees each function of a namespace under one joined name."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Tag, model_validator

from tightfit.server.block_request import AllowedCallers, by_type, function_tool, only_tool_type
from tightfit.server.completion_bodies import Json
from tightfit.server.errors import ApiError
from tightfit.server.protocol import FailFastList, FunctionDefinition, NamedFunction, StrictModel
from tightfit.server.unsupported_fields import unsupported_error

_NO_SEARCH = ': tightfit runs no hosted tools. Use a function, or in Codex set web_search = "disabled"'


class ResponseFunctionTool(FunctionDefinition):
    """A function that the model may call."""

    type: Annotated[Literal["function"], only_tool_type("function")]
    defer_loading: bool | None = None
    allowed_callers: AllowedCallers | None = None

    @model_validator(mode="after")
    def _refuse_deferral(self) -> Self:
        if self.defer_loading:
            raise unsupported_error("defer_loading", ": it needs the hosted tool_search")
        return self


class NamespaceTool(NamedFunction):
    """A group of functions."""

    type: Literal["namespace"]
    description: str | None = None
    tools: FailFastList[ResponseFunctionTool]


class OfflineSearchTool(StrictModel):
    """A search in the pages that the server has cached, which Codex offers by default.

    tightfit has cached none, so the model is not shown it. A search of the live web is refused.
    """

    type: Literal["web_search"]
    external_web_access: bool | None = None

    @model_validator(mode="after")
    def _refuse_live_search(self) -> Self:
        if self.external_web_access is not False:
            raise unsupported_error("web_search", _NO_SEARCH)
        return self


ResponseTool = Annotated[
    Annotated[ResponseFunctionTool, Tag("function")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[OfflineSearchTool, Tag("web_search")],
    by_type(remedies={"web_search_preview": _NO_SEARCH}),
]


class FunctionChoice(NamedFunction):
    """A `tool_choice` that names one function."""

    type: Literal["function"]
    namespace: str | None = None


class AllowedToolsChoice(StrictModel):
    """A `tool_choice` that limits the model to some of the functions."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: FailFastList[FunctionChoice]


ResponseToolChoice = (
    Literal["auto", "none", "required"]
    | Annotated[
        Annotated[FunctionChoice, Tag("function")] | Annotated[AllowedToolsChoice, Tag("allowed_tools")], by_type()
    ]
)


class OfferedFunction(NamedTuple):
    """A function of the request's, and the namespace that it is in."""

    definition: ResponseFunctionTool
    namespace: NamespaceTool | None = None

    @property
    def name(self) -> str:
        """The name by which the model calls it."""
        return qualified_name(self.definition.name, self.namespace.name if self.namespace else None)

    def for_engine(self) -> Json:
        definition = self.definition
        description = definition.description
        if self.namespace and self.namespace.description and definition is self.namespace.tools[0]:
            description = f"{self.namespace.name}: {self.namespace.description}\n\n{description or ''}"
        return function_tool(
            self.name, description=description, parameters=definition.parameters, strict=definition.strict
        )


def qualified_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def list_functions(tools: Iterable[ResponseTool]) -> Iterator[OfferedFunction]:
    for tool in tools:
        if isinstance(tool, ResponseFunctionTool):
            yield OfferedFunction(tool)
        elif isinstance(tool, NamespaceTool):
            yield from (OfferedFunction(definition, tool) for definition in tool.tools)


def translate_tools(tools: Iterable[ResponseTool], choice: ResponseToolChoice) -> tuple[list[Json], str | Json]:
    """Returns the engine's `tools` and `tool_choice`."""
    functions = list(list_functions(tools))
    engine_choice: str | Json
    if isinstance(choice, AllowedToolsChoice):
        allowed = {qualified_name(tool.name, tool.namespace) for tool in choice.tools}
        if unknown := allowed.difference(function.name for function in functions):
            raise ApiError(
                400, f"tool_choice names {min(unknown):.80}, which is not among the tools.", param="tool_choice"
            )
        functions = [function for function in functions if function.name in allowed]
        engine_choice = choice.mode
    elif isinstance(choice, FunctionChoice):
        engine_choice = {"type": "function", "function": {"name": qualified_name(choice.name, choice.namespace)}}
    else:
        engine_choice = choice
    return [function.for_engine() for function in functions], engine_choice
