"""Turns a prompt, as the caller gave it, into token ids and the tensors of its images."""

import copy
import operator
import sys
import threading
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy
from cachetools import LRUCache, cachedmethod

from autodeploy.config.llm_args import DEFAULT_MAX_IMAGE_PIXELS
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import InvalidRequestError, PromptTooLongError, suggestion
from autodeploy.inputs.chat import Chat, normalize_dicts, normalize_message, normalize_tools, with_parsed_arguments
from autodeploy.inputs.chat_template import ChatTemplate, choose_template
from autodeploy.inputs.hf_processor import Processed, process, with_tokens
from autodeploy.inputs.images import LowDetail, read_images
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.placeholders import media_tokens
from autodeploy.inputs.processor_options import without_tiling
from autodeploy.inputs.special_tokens import BREAK, Escaper, special_tokens

Prompt = str | list[int] | dict[str, Any]
InputProcessor = Callable[[Prompt, SamplingParams], tuple[list[int], dict[str, Any] | None]]

_CHAT_KEYS = ("tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message")
_MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs")
PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages", "chat_template_kwargs", *_MEDIA_KEYS, *_CHAT_KEYS)
_TEMPLATE_CACHE_BYTES = 2**22
_TEMPLATE_FACTS_BYTES = 2**13  # What is learned about one template takes less.
_NUM_ESCAPERS = 4  # The size of each depends on the tokenizer alone.
_CACHE_LOCK = threading.Lock()


class ADInputProcessor:
    """Applies the chat template to a prompt, tokenizes it and preprocesses its images.

    A prompt is a text, a list of token ids, or a dict with `prompt`, `prompt_token_ids` or `messages`. The caller's
    objects are never changed.

    Args:
        tokenizer: A transformers tokenizer. With None, only token ids are accepted.
        processor: A transformers processor, if the model takes images.
        allow_paths: Whether an image may name a file on this machine.
        allow_special_tokens: Whether a special token that is typed in a chat acts as that token, and not as text.
        max_image_pixels: The most pixels in all images of a prompt together.
    """

    def __init__(
        self,
        tokenizer: Any,
        processor: Any = None,
        allow_paths: bool = True,
        allow_special_tokens: bool = False,
        max_image_pixels: int = DEFAULT_MAX_IMAGE_PIXELS,
    ) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.allow_paths = allow_paths
        self.allow_special_tokens = allow_special_tokens
        self.why_text_only = "The model has no image processor, or skip_tokenizer_init is set."
        self.max_seq_len: int | None = None  # A long text that is far beyond it is rejected before it is all tokenized.
        self.max_image_pixels = max_image_pixels
        self._media_tokens = media_tokens(processor)
        self._templates: LRUCache[Any, ChatTemplate] = LRUCache(_TEMPLATE_CACHE_BYTES, _template_bytes)
        self._escapers: LRUCache[Any, Escaper] = LRUCache(_NUM_ESCAPERS)

    def __call__(self, inputs: Prompt, sampling_params: SamplingParams) -> tuple[list[int], dict[str, Any] | None]:
        """Processes one prompt.

        Args:
            inputs: The prompt.
            sampling_params: Only `add_special_tokens` and `truncate_prompt_tokens` are used.

        Returns:
            The token ids, and the processor's tensors as `{"multimodal_data": ...}`, or None without images.

        Raises:
            InvalidRequestError: If the prompt or one of its images is not valid for this model.
        """
        prompt = _as_dict(inputs)
        keep = sampling_params.truncate_prompt_tokens
        if "prompt_token_ids" in prompt:
            result = Processed(_as_token_ids(prompt["prompt_token_ids"]))
        elif "messages" in prompt:
            result = self._process_chat(prompt, keep)
        else:
            images = _images_of(prompt)
            text = self._shorten(_checked_text(prompt["prompt"]), bool(images), keep, self._encode)
            result = self._process(prompt, text, images, sampling_params.add_special_tokens)
        if keep and 0 < keep < len(result.token_ids):
            result = self._drop_first_tokens(result, len(result.token_ids) - keep)
        if result.data:
            return result.token_ids, {"multimodal_data": result.data}
        return result.token_ids, None

    def example(self) -> Processed:
        """Returns a short prompt around one small image, with which a loaded model is verified."""
        pixels = numpy.random.default_rng(0).integers(256, size=(56, 84, 3), dtype=numpy.uint8)
        prompt = {"mm_processor_kwargs": without_tiling(self.processor)}
        question = "What do you see in it?"
        try:
            content = [{"type": "image", "image": pixels}, question]
            return self._process_chat(prompt | {"messages": [{"role": "user", "content": content}]})
        except InvalidRequestError:
            placeholder = getattr(self.processor, "image_token", "")
            return self._process(prompt, f"{placeholder}{question}", [pixels], add_special_tokens=True)

    def chat_template(self, name_or_text: str | None = None, tools: Any = None) -> ChatTemplate:
        """Returns the template that a prompt with this `chat_template` and these `tools` gets."""
        return self._template(choose_template(self._require_tokenizer(), self.processor, name_or_text, tools))

    @cachedmethod(lambda self: self._templates, lock=lambda _: _CACHE_LOCK)
    def _template(self, text: str) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, text)

    def _escaper_for(self, template: ChatTemplate) -> Escaper:
        if self.allow_special_tokens:
            return self._escaper(frozenset(), frozenset())
        return self._escaper(self._special_tokens | template.turn_tokens, template.result_tokens - self._special_tokens)

    @cachedmethod(lambda self: self._escapers, lock=lambda _: _CACHE_LOCK)
    def _escaper(self, untrusted: frozenset[str], in_results: frozenset[str]) -> Escaper:
        # A placeholder stands for an image, so one that is typed is never meant as the token.
        return Escaper(self.tokenizer, frozenset(self._media_tokens), untrusted, in_results)

    @cached_property
    def _special_tokens(self) -> frozenset[str]:
        return special_tokens(self.tokenizer)

    def _process_chat(self, prompt: dict[str, Any], keep: int | None = None) -> Processed:
        text, images, escaper = self._render(prompt, keep)
        # A tokenizer's template writes the special tokens itself. A processor's may leave the first to the tokenizer.
        bos = self.tokenizer.bos_token
        starts_with_bos = bos and text.startswith(bos)
        add_special_tokens, add_bos = (False, False) if starts_with_bos else self._processor_adds
        if add_bos and not images:  # Such a chat does not go through the processor.
            text = bos + text
        encode = escaper.encode if BREAK in text else self._encode
        text = self._shorten(_checked_text(text), bool(images), keep, encode)
        if not escaper.has_typed_tokens(text):
            return self._process(prompt, text.replace(BREAK, ""), images, add_special_tokens)
        if not images:
            return Processed(escaper.encode(text, add_special_tokens))
        processor = copy.copy(self.processor)
        processor.tokenizer = escaper.tokenizer
        return self._process_images(processor, prompt, text, images, add_special_tokens)

    def _shorten(self, text: str, has_images: bool, keep: int | None, encode: Callable[[str], list[int]]) -> str:
        """Avoids tokenizing all of a huge text.

        It returns the whole text, or an end of it that has more than the last `keep` tokens. A text that is far beyond
        `max_seq_len` is rejected.
        """
        limits = [count for count in (keep, self.max_seq_len) if count and count > 0]
        if not limits:
            return text
        limit = min(limits)
        end = part_beyond(limit, text, encode, from_end=True)
        if not end:
            return text
        if limit != keep:
            raise PromptTooLongError(
                f"The prompt has far more tokens than max_seq_len={limit}. Shorten it, set truncate_prompt_tokens, or"
                " raise that limit."
            )
        if has_images:
            num_kept = self._count_media_tokens(end)
            # With no placeholder in the text, a processor puts the images first.
            if num_kept == 0 or num_kept != self._count_media_tokens(text):
                raise InvalidRequestError("truncate_prompt_tokens would cut into an image. Shorten the text after it.")
        return end

    def _count_media_tokens(self, text: str) -> int:
        return sum(text.count(token) for token in self._media_tokens)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _process(self, prompt: dict[str, Any], text: str, images: list[Any], add_special_tokens: bool) -> Processed:
        if images:
            self._require_processor()
        elif not any(token in text for token in self._media_tokens):
            return Processed(self._encode(text, add_special_tokens))
        return self._process_images(self.processor, prompt, text, images, add_special_tokens)

    def _process_images(
        self, processor: Any, prompt: dict[str, Any], text: str, images: list[Any], add_special_tokens: bool
    ) -> Processed:
        options = prompt.get("mm_processor_kwargs", {})
        is_low_detail = images and all(isinstance(image, LowDetail) for image in images)
        if is_low_detail and isinstance(options, Mapping):  # An option holds for all images of a prompt.
            options = {**without_tiling(processor), **options}
        images = read_images(images, self.allow_paths, self.max_image_pixels)
        return process(processor, text, images, add_special_tokens, options)

    def _drop_first_tokens(self, result: Processed, count: int) -> Processed:
        token_ids = result.token_ids
        if result.data:
            media_ids = set(self.processor.tokenizer.convert_tokens_to_ids(self._media_tokens))
            first_media = next((position for position, token in enumerate(token_ids) if token in media_ids), 0)
            if count > first_media:
                raise InvalidRequestError(
                    "truncate_prompt_tokens would cut into an image. Raise it to"
                    f" {len(token_ids) - first_media}, or leave the image out."
                )
        dropped: list[list[int]] = [[] for _ in range(count)]
        kept = [[token] for token in token_ids[count:]]
        return with_tokens(result, dropped + kept)

    @cached_property
    def _processor_adds(self) -> tuple[bool, bool]:
        """What a processor with a template adds to a chat: the tokenizer's special tokens, and a BOS of its own."""
        if not getattr(self.processor, "chat_template", None):
            return False, False
        try:
            by_default = self.processor(text=["a"])["input_ids"][0]
            without = self.processor(text=["a"], add_special_tokens=False)["input_ids"][0]
        except Exception:  # Some take no text without an image.
            return True, False
        return len(by_default) != len(without), bool(without[0] == self.tokenizer.bos_token_id)

    def _require_processor(self) -> None:
        if getattr(self.processor, "image_processor", None) is None:
            raise InvalidRequestError(f"This LLM takes text only. {self.why_text_only}")

    def _require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InvalidRequestError("Text needs a tokenizer. Pass token ids, or start without skip_tokenizer_init.")
        return self.tokenizer

    def _render(self, prompt: dict[str, Any], keep: int | None) -> tuple[str, list[Any], Escaper]:
        """Applies the chat template. Returns the text, its images in order, and the escaper that put breaks in it."""
        options = _template_options(prompt)
        tools = normalize_tools(options.pop("tools", None))
        documents = normalize_dicts(options.pop("documents", None), "documents")
        template = self.chat_template(options.pop("chat_template", None), tools)
        self._check_messages(prompt["messages"], keep)
        images: list[Any] = []
        messages = []
        for number, given in enumerate(prompt["messages"]):
            message = normalize_message(given, number, images)
            if "tool_calls" in message and not template.takes_arguments_as_text:
                message = with_parsed_arguments(message)
            messages.append(message)
        if images:
            self._require_processor()
        escaper = self._escaper_for(template)
        try:
            text, chat = template.render(escaper.escape(Chat(messages, tools, documents, options)))
        except RecursionError:
            raise InvalidRequestError("A value in the chat is nested too deeply. Flatten it.") from None
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error).replace(BREAK, "")) from None
        return text, [images[number] for number in chat.image_numbers()], escaper

    def _check_messages(self, messages: Any, keep: int | None) -> None:
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError("'messages' must be a non-empty list of dicts with 'role' and 'content'.")
        if self.max_seq_len and len(messages) > self.max_seq_len and not keep:  # Each takes at least a token.
            raise PromptTooLongError(
                f"The chat has {len(messages)} messages, and so more tokens than max_seq_len={self.max_seq_len}."
                " Shorten it, set truncate_prompt_tokens, or raise that limit."
            )


def _template_bytes(template: ChatTemplate) -> int:
    return sys.getsizeof(template.text) + _TEMPLATE_FACTS_BYTES


def _template_options(prompt: dict[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments for `apply_chat_template`."""
    variables = prompt.get("chat_template_kwargs", {})
    if not isinstance(variables, Mapping):
        raise InvalidRequestError("'chat_template_kwargs' must be a dict.")
    options = dict(variables)
    for key in _CHAT_KEYS:
        if key in prompt:
            options[key] = prompt[key]
    options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
    return options


def _as_dict(inputs: Any) -> dict[str, Any]:
    """Returns any form of prompt as a checked dict, without the keys whose value is None."""
    if isinstance(inputs, str):
        return {"prompt": inputs}
    if not isinstance(inputs, Mapping):
        return {"prompt_token_ids": inputs}
    prompt = {key: value for key, value in inputs.items() if value is not None}
    _check_keys(prompt)
    _check_images_are_used(prompt)
    return prompt


def _check_keys(prompt: dict[str, Any]) -> None:
    for key in prompt:
        if key in PROMPT_KEYS:
            continue
        hint = suggestion(str(key), PROMPT_KEYS)
        if "role" in prompt:
            hint = " Put messages in a dict: {'messages': [...]}."
        raise InvalidRequestError(f"Unknown key {key!r} in a prompt.{hint}")
    if not prompt.keys() & {"prompt", "prompt_token_ids", "messages"}:
        raise InvalidRequestError("A prompt dict needs 'prompt', 'prompt_token_ids' or 'messages'.")
    chat_keys = prompt.keys() & {*_CHAT_KEYS, "chat_template_kwargs"}
    if chat_keys and "messages" not in prompt:
        raise InvalidRequestError(f"{chat_keys.pop()!r} applies only together with 'messages'.")


def _check_images_are_used(prompt: dict[str, Any]) -> None:
    """Rejects each combination of keys under which images would be dropped silently."""
    if "messages" in prompt and "multi_modal_data" in prompt:
        raise InvalidRequestError("'messages' cannot go with 'multi_modal_data'. Put the images in the messages.")
    if _images_of(prompt) and "prompt_token_ids" in prompt:
        raise InvalidRequestError("'multi_modal_data' goes with the text in 'prompt', not with 'prompt_token_ids'.")
    if "prompt_token_ids" in prompt and isinstance(prompt.get("messages"), list | tuple):
        images: list[Any] = []
        for number, message in enumerate(prompt["messages"]):
            normalize_message(message, number, images)
        if images:
            raise InvalidRequestError("'prompt_token_ids' would replace 'messages' and their images. Give only one.")


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"'prompt' must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The prompt has a lone surrogate at character {error.start}.") from None
    return text


def _images_of(prompt: dict[str, Any]) -> list[Any]:
    """Returns the images in a prompt's `multi_modal_data`."""
    media = prompt.get("multi_modal_data", {})
    if not isinstance(media, Mapping):
        raise InvalidRequestError("multi_modal_data must be a dict such as {'image': [...]}.")
    for key, items in media.items():
        if key != "image" and _as_list(items):
            raise InvalidRequestError(f"multi_modal_data takes only 'image', not {key!r}.")
    return _as_list(media.get("image"))


def _as_list(images: Any) -> list[Any]:
    if images is None:
        return []
    is_batch = getattr(images, "ndim", 0) == 4
    if isinstance(images, list | tuple) or is_batch:
        return list(images)
    return [images]


def _as_token_ids(values: Any) -> list[int]:
    try:
        if not isinstance(values, bytes | bytearray | set):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise InvalidRequestError(f"A prompt is a string, a list of integer token ids or a dict, not {values!r:.60}.")
