"""The parts of a chat request that offer tools and choose among them."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from autodeploy.serve import custom_tools
from autodeploy.serve.limits import MAX_TOOLS, Name, at_most
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.typed_parts import as_given, of_type

ToolName = Annotated[Name, Field(min_length=1)]


class _Tagged(Body):
    """An object whose `type` is also the key of its details."""

    type: str

    @model_validator(mode="after")
    def _check_details(self) -> Self:
        if self.type in type(self).model_fields and getattr(self, self.type) is None:
            raise ValueError(f"The type {self.type!r} needs the key {self.type!r}.")
        return self


class Function(Body):
    """A function that the model may call."""

    model_config = ConfigDict(extra="allow")

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class InputGrammar(Body):
    """The grammar that the input of a custom tool must follow."""

    syntax: Name
    definition: str

    @model_validator(mode="after")
    def _check_syntax(self) -> Self:
        if self.syntax != "regex":
            raise ValueError(
                f"A custom tool's grammar in {self.syntax!r:.40} cannot be enforced. Use the syntax 'regex', or leave"
                " the format out and put the grammar in the description."
            )
        return self


class InputFormat(_Tagged):
    """What a custom tool takes: any text, or one that follows a grammar."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class Custom(Body):
    """A tool whose input is a text."""

    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat(type="text")


class Tool(_Tagged):
    """One entry of a chat's `tools`."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: Custom | None = None

    def as_function(self) -> dict[str, Any]:
        """Returns the function that the chat template and the parser get."""
        details = getattr(self, self.type)
        if isinstance(details, Function):
            return as_given(details)
        regex = None
        if details.format.type == "grammar":
            regex = details.format.grammar.definition
        return custom_tools.as_function(details.name, details.description, regex)


Tools = Annotated[Items[Annotated[Tool, of_type("function", "custom", default="function")]], at_most(MAX_TOOLS)]


class Named(Body):
    """The name of a tool."""

    name: Name


class NamedTool(_Tagged):
    """A choice of one tool."""

    type: Literal["function", "custom"] = "function"
    function: Named | None = None
    custom: Named | None = None

    def for_parser(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": getattr(self, self.type).name}}


class AllowedTools(Body):
    """The tools that may be called, and whether one must be. The model is still shown all of them."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[NamedTool, of_type("function", "custom", default="function")]], at_most(MAX_TOOLS)]


class ToolSelection(_Tagged):
    """A `tool_choice` that names one tool or several."""

    type: Literal["function", "custom", "allowed_tools"] = "function"
    function: Named | None = None
    custom: Named | None = None
    allowed_tools: AllowedTools | None = None

    def for_parser(self) -> dict[str, Any]:
        details = getattr(self, self.type)
        if isinstance(details, Named):
            return {"type": "function", "function": {"name": details.name}}
        tools = [tool.for_parser() for tool in details.tools]
        return {"type": self.type, "allowed_tools": {"mode": details.mode, "tools": tools}}


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | ToolSelection,
    of_type("function", "custom", "allowed_tools", default="function"),
]
