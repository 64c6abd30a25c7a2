"""The parts of a request that offer tools and choose among them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from autodeploy.serve.fields import Unsupported
from autodeploy.serve.limits import MAX_FIELDS, MAX_TOOLS, Name, at_most
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.tool_protocol import ToolName
from autodeploy.serve.typed_parts import of_type

_UNSUPPORTED = {
    "defer_loading": Unsupported("The model is shown every tool.", (False,)),
    "allowed_callers": Unsupported("Only the model calls tools.", (["direct"],)),
}


class Tool(Body):
    """A tool that the client defines and runs."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: Annotated[Items[dict[str, Any]], at_most(MAX_FIELDS)] = []
    strict: bool = False
    eager_input_streaming: bool | None = None
    defer_loading: Any = None
    allowed_callers: Any = None

    def model_post_init(self, context: Any, /) -> None:
        for name, unsupported in _UNSUPPORTED.items():
            unsupported.check(name, getattr(self, name), context)

    def for_chat(self) -> dict[str, Any]:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        function: dict[str, Any] = {"name": self.name, "description": description, "parameters": self.input_schema}
        if self.strict:
            function["strict"] = True
        return {"type": "function", "function": function}


Tools = Annotated[Items[Annotated[Tool, of_type("custom", default="custom")]], at_most(MAX_TOOLS)]


class ToolChoice(Body):
    """Whether the model may, must or must not call tools."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("The type 'tool' and the key 'name' go together.")
        return self

    def for_chat(self) -> dict[str, Any]:
        """Returns the fields that mean the same in a chat request."""
        choice: str | dict[str, Any] = self.type
        if self.type == "any":
            choice = "required"
        elif self.type == "tool":
            choice = {"type": "function", "function": {"name": self.name}}
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}
