"""A request's `tools` and `tool_choice`, and the forms that a chat has for them."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, model_validator

from autodeploy.serve.fields import Unsupported
from autodeploy.serve.limits import MAX_TOOLS, Name, at_most
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.tool_protocol import InputGrammar, ToolName
from autodeploy.serve.typed_parts import of_type

_UNSUPPORTED = {
    **dict.fromkeys(("defer_loading", "async"), Unsupported(neutral=(False,))),
    "allowed_callers": Unsupported(neutral=(["direct"], ["direct", "programmatic"], ["programmatic", "direct"])),
}


class _Tool(Body):
    """What all tools have."""

    name: ToolName
    description: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_support(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict):
            for name, unsupported in _UNSUPPORTED.items():
                unsupported.check(name, data.get(name), info.context)
        return data


class FunctionTool(_Tool):
    """A function that the model may call."""

    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> dict[str, Any]:
        return {"function": {key: value for key, value in self if key != "type"}}


class FreeText(Body):
    """The format of a custom tool that takes any text."""

    type: Literal["text"] = "text"


class Grammar(InputGrammar):
    """The format of a custom tool whose input follows a grammar."""

    type: Literal["grammar"]


class CustomTool(_Tool):
    """A tool whose input is a text."""

    type: Literal["custom"]
    format: Annotated[FreeText | Grammar, Field(discriminator="type"), of_type("text", "grammar")] = FreeText()

    def for_chat(self) -> dict[str, Any]:
        custom: dict[str, Any] = {"name": self.name, "description": self.description}
        if isinstance(self.format, Grammar):
            custom["format"] = {"type": "grammar", "grammar": self.format.model_dump()}
        return {"type": "custom", "custom": custom}


Tools = Annotated[
    Items[Annotated[FunctionTool | CustomTool, Field(discriminator="type"), of_type("function", "custom")]],
    at_most(MAX_TOOLS),
]


class NamedTool(Body):
    """A choice of one tool."""

    type: Literal["function", "custom"]
    name: Name

    def for_chat(self) -> dict[str, Any]:
        return {"type": self.type, self.type: {"name": self.name}}


class AllowedTools(Body):
    """A choice of the tools that may be called, and of whether one must be."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[Items[Annotated[NamedTool, of_type("function", "custom")]], at_most(MAX_TOOLS)]

    def for_chat(self) -> dict[str, Any]:
        tools = [tool.for_chat() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedTools, Field(discriminator="type")],
    of_type("function", "custom", "allowed_tools"),
]
