"""The content blocks of messages. Keys that cannot change a prompt, such as `cache_control`, are dropped."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from autodeploy.serve.anthropic import signature
from autodeploy.serve.fields import Unsupported, refuse
from autodeploy.serve.limits import MAX_PARTS, Name, at_most
from autodeploy.serve.protocol import Body, Items
from autodeploy.serve.typed_parts import of_type

Part = dict[str, Any]  # Of a chat message.

_NO_CITATIONS = Unsupported("Ask for quotes in the prompt.", ({}, {"enabled": False}))
_BY_TYPE = Field(discriminator="type")


def _text_as_block(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


TEXT_OR_BLOCKS = BeforeValidator(_text_as_block)


def text_parts(*texts: str) -> list[Part]:
    """Returns a part for each of the texts that is not empty."""
    return [{"type": "text", "text": text} for text in texts if text]


class Text(Body):
    """A text."""

    type: Literal["text"]
    text: str

    def parts(self) -> list[Part]:
        return text_parts(self.text)


Texts = Annotated[Items[Annotated[Text, of_type("text")]], at_most(MAX_PARTS), TEXT_OR_BLOCKS]


class Base64Source(Body):
    """The file of an image."""

    type: Literal["base64"]
    media_type: Annotated[Name, Field(pattern=r"^image/[\w.+-]+$")]
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    """The address of an image."""

    type: Literal["url"]
    url: str


class Image(Body):
    """An image."""

    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE, of_type("base64", "url")]
    transformations: Any = None

    def model_post_init(self, context: Any, /) -> None:
        Unsupported(neutral=({},)).check("transformations", self.transformations, context)

    def parts(self) -> list[Part]:
        return [{"type": "image_url", "image_url": {"url": self.source.url}}]


class TextSource(Body):
    """The text of a document."""

    type: Literal["text"]
    data: str

    def parts(self) -> list[Part]:
        return text_parts(self.data)


class ContentSource(Body):
    """The blocks of a document."""

    type: Literal["content"]
    content: Annotated[
        Items[Annotated[Text | Image, _BY_TYPE, of_type("text", "image")]], at_most(MAX_PARTS), TEXT_OR_BLOCKS
    ]

    def parts(self) -> list[Part]:
        return [part for block in self.content for part in block.parts()]


class _Citable(Body):
    """A block from which Anthropic's own models can cite."""

    citations: Any = None

    def model_post_init(self, context: Any, /) -> None:
        _NO_CITATIONS.check("citations", self.citations, context)


class Document(_Citable):
    """A document that is no PDF file."""

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, _BY_TYPE, of_type("text", "content")]
    title: str = ""
    context: str = ""

    def parts(self) -> list[Part]:
        return text_parts(self.title, self.context) + self.source.parts()


class SearchResult(_Citable):
    """A passage that the client has found."""

    type: Literal["search_result"]
    source: str
    title: str
    content: Texts

    def parts(self) -> list[Part]:
        return text_parts(self.title, self.source, *(block.text for block in self.content))


class Thinking(Body):
    """The reasoning of an earlier answer."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""

    def model_post_init(self, context: Any, /) -> None:
        self.thinking = self.thinking or signature.decode(self.signature)


class RedactedThinking(Body):
    """Reasoning that only Anthropic can read."""

    type: Literal["redacted_thinking"]

    def model_post_init(self, context: Any, /) -> None:
        refuse("A redacted_thinking block is encrypted for another server; leave it out.", context)


class ToolUse(Body):
    """A tool call of an earlier answer."""

    type: Literal["tool_use"]
    id: Name
    name: Name
    input: dict[str, Any] = {}


Content = Text | Image | Document | SearchResult
_CONTENT_TYPES = ("text", "image", "document", "search_result")


class ToolResult(Body):
    """What a tool call has returned."""

    type: Literal["tool_result"]
    tool_use_id: Name
    content: Annotated[
        Items[Annotated[Content, _BY_TYPE, of_type(*_CONTENT_TYPES)]], at_most(MAX_PARTS), TEXT_OR_BLOCKS
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def parts(self) -> list[Part]:
        """No template has a field for a failure, so the text says it."""
        parts = [part for block in self.content for part in block.parts()]
        if self.is_error or self.status == "failed":
            return text_parts("Error:") + parts
        return parts


UserBlock = Annotated[Content | ToolResult, _BY_TYPE, of_type(*_CONTENT_TYPES, "tool_result")]
AssistantBlock = Annotated[
    Text | Thinking | RedactedThinking | ToolUse, _BY_TYPE, of_type("text", "thinking", "redacted_thinking", "tool_use")
]
