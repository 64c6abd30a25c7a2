"""From a prompt, as the caller gave it, to token ids and the tensors of its images."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import InvalidRequestError, describe, suggestion
from autodeploy.inputs.chat import needs_content_parts, normalize_message
from autodeploy.inputs.hf_processor import Processed, image_options, process, with_tokens
from autodeploy.inputs.images import read_image
from autodeploy.inputs.length_guard import part_beyond
from autodeploy.inputs.placeholders import PlaceholderEscaper, media_tokens

Prompt = str | list[int] | dict[str, Any]
InputProcessor = Callable[[Prompt, SamplingParams], tuple[list[int], dict[str, Any] | None]]

_CHAT_KEYS = ("tools", "documents", "chat_template", "add_generation_prompt", "continue_final_message")
_MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs")
_KEYS = ("prompt", "prompt_token_ids", "messages", "chat_template_kwargs", *_MEDIA_KEYS, *_CHAT_KEYS)
_TILING_OPTIONS = {"do_image_splitting", "crop_to_patches", "do_pan_and_scan"}


class ADInputProcessor:
    """Takes text, token ids, or a dict with `prompt`, `prompt_token_ids` or `messages`. It changes none of them.

    Without `allow_paths`, an image may not name a file of this machine.
    """

    def __init__(self, tokenizer: Any, processor: Any = None, allow_paths: bool = True) -> None:
        self.tokenizer = tokenizer
        self.processor = processor
        self.allow_paths = allow_paths
        self.why_text_only = "The model has no image processor, or skip_tokenizer_init is set."
        self.max_seq_len: int | None = None  # A long text that is far beyond it is refused before it is all tokenized.
        self._media_tokens = media_tokens(processor)

    def __call__(self, inputs: Prompt, sampling_params: SamplingParams) -> tuple[list[int], dict[str, Any] | None]:
        """The token ids and, if there are images, the processor's tensors as `{"multimodal_data": ...}`."""
        prompt = _as_dict(inputs)
        keep = sampling_params.truncate_prompt_tokens
        if "prompt_token_ids" in prompt:
            result = Processed(_integers(prompt["prompt_token_ids"]))
        elif "messages" in prompt:
            result = self._chat(prompt, keep)
        else:
            images = _images_of(prompt)
            text = self._needed_part(_checked_text(prompt["prompt"]), bool(images), keep)
            result = self._process(prompt, text, images, sampling_params.add_special_tokens)
        if keep and 0 < keep < len(result.token_ids):
            result = self._truncated(result, len(result.token_ids) - keep)
        return result.token_ids, {"multimodal_data": result.data} if result.data else None

    def example(self) -> Processed:
        """A short prompt around one small image, with which a deployment is verified."""
        pixels = numpy.random.default_rng(0).integers(256, size=(56, 84, 3), dtype=numpy.uint8)
        prompt = {"mm_processor_kwargs": dict.fromkeys(image_options(self.processor) & _TILING_OPTIONS, False)}
        question = "What do you see in it?"
        try:
            content = [{"type": "image", "image": pixels}, question]
            return self._chat(prompt | {"messages": [{"role": "user", "content": content}]})
        except InvalidRequestError:
            return self._process(prompt, f"{getattr(self.processor, 'image_token', '')}{question}", [pixels], True)

    def _chat(self, prompt: dict[str, Any], keep: int | None = None) -> Processed:
        typed = PlaceholderEscaper(self._require_tokenizer(), self._media_tokens)
        text, images = self._render(prompt, typed)
        # A tokenizer's template writes the special tokens itself. A processor's may leave the first to the tokenizer.
        bos = self.tokenizer.bos_token
        add_special_tokens = bool(getattr(self.processor, "chat_template", None)) and not (bos and text.startswith(bos))
        text = self._needed_part(_checked_text(typed.with_ends(text)), bool(images), keep)
        if typed.ends:  # Some may have been cut off.
            del typed.ends[: len(typed.ends) - text.count(self.tokenizer.eos_token)]
        result = self._process(prompt, text, images, add_special_tokens)
        return with_tokens(result, typed.spellings(result.token_ids)) if typed.ends else result

    def _needed_part(self, text: str, has_images: bool, keep: int | None) -> str:
        """All of it, or an end that has more than the `keep` last tokens."""
        limit = min((count for count in (keep, self.max_seq_len) if count and count > 0), default=None)
        if not limit or not (part := part_beyond(limit, text, self._encode, from_end=True)):
            return text
        if limit != keep:
            raise InvalidRequestError(
                f"The prompt has far more tokens than max_seq_len={limit}. Shorten it, set truncate_prompt_tokens, or"
                " raise that limit."
            )
        kept, total = (sum(map(piece.count, self._media_tokens)) for piece in (part, text))
        if has_images and not 0 < kept == total:  # With no placeholder, a processor puts images first.
            raise InvalidRequestError("truncate_prompt_tokens would cut into an image. Shorten the text after it.")
        return part

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _process(self, prompt: dict[str, Any], text: str, images: list[Any], add_special_tokens: bool) -> Processed:
        if images:
            self._require_processor()
        elif not any(token in text for token in self._media_tokens):
            return Processed(self._encode(text, add_special_tokens))
        images = [read_image(image, number, self.allow_paths) for number, image in enumerate(images)]
        return process(self.processor, text, images, add_special_tokens, prompt.get("mm_processor_kwargs", {}))

    def _truncated(self, result: Processed, cut: int) -> Processed:
        if result.data:
            media = set(self.processor.tokenizer.convert_tokens_to_ids(self._media_tokens))
            first = next((at for at, token in enumerate(result.token_ids) if token in media), 0)
            if cut > first:
                raise InvalidRequestError(
                    "truncate_prompt_tokens would cut into an image. Raise it to"
                    f" {len(result.token_ids) - first}, or leave the image out."
                )
        return with_tokens(result, [[token] * (at >= cut) for at, token in enumerate(result.token_ids)])

    def _require_processor(self) -> None:
        if getattr(self.processor, "image_processor", None) is None:
            raise InvalidRequestError(f"This deployment takes text only. {self.why_text_only}")

    def _require_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise InvalidRequestError("Text needs a tokenizer. Pass token ids, or start without skip_tokenizer_init.")
        return self.tokenizer

    def _render(self, prompt: dict[str, Any], typed: PlaceholderEscaper) -> tuple[str, list[Any]]:
        """The chat as one text, and its images in order."""
        tokenizer = self._require_tokenizer()
        messages = prompt["messages"]
        extra = prompt.get("chat_template_kwargs", {})
        if not isinstance(extra, Mapping):
            raise InvalidRequestError("'chat_template_kwargs' must be a dict.")
        options = {**extra, **{key: prompt[key] for key in _CHAT_KEYS if key in prompt}}
        options |= {key: typed.hidden(options[key]) for key in ("tools", "documents") if key in options}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        renderer = self.processor if getattr(self.processor, "chat_template", None) else tokenizer
        if not (options.get("chat_template") or renderer.chat_template):
            raise InvalidRequestError(
                "This model has no chat template. Give one as 'chat_template' beside 'messages' or in"
                " tokenizer_kwargs, or send plain text."
            )
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidRequestError("'messages' must be a non-empty list of dicts with 'role' and 'content'.")

        def render(messages: list[dict[str, Any]], **changes: Any) -> str:
            return renderer.apply_chat_template(messages, tokenize=False, **options | changes)

        as_parts = needs_content_parts(render)
        images = list[Any]()
        chat = [typed.hidden(normalize_message(item, number, as_parts, images)) for number, item in enumerate(messages)]
        if images:
            self._require_processor()
        try:
            text = render(chat)
            unused = [key for key in ("tools", "documents") if options.get(key) and render(chat, **{key: None}) == text]
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(f"The chat template rejects these messages ({describe(error)}).") from error
        if unused:
            raise InvalidRequestError(
                f"The chat template does not use {unused[0]!r}, so the model would not see them. Give a 'chat_template'"
                " that does (to a server, with --chat_template FILE), or put them in a message."
            )
        return text, images


def _as_dict(inputs: Any) -> dict[str, Any]:
    if not isinstance(inputs, Mapping):
        return {"prompt" if isinstance(inputs, str) else "prompt_token_ids": inputs}
    prompt = {key: value for key, value in inputs.items() if value is not None}
    if unknown := [key for key in prompt if key not in _KEYS]:
        hint = (
            " Put messages in a dict: {'messages': [...]}." if "role" in prompt else suggestion(str(unknown[0]), _KEYS)
        )
        raise InvalidRequestError(f"Unknown key {unknown[0]!r} in a prompt.{hint}")
    if not prompt.keys() & {"prompt", "prompt_token_ids", "messages"}:
        raise InvalidRequestError("A prompt dict needs 'prompt', 'prompt_token_ids' or 'messages'.")
    if "messages" not in prompt and (stray := prompt.keys() & {*_CHAT_KEYS, "chat_template_kwargs"}):
        raise InvalidRequestError(f"{stray.pop()!r} applies only together with 'messages'.")
    if "messages" in prompt and "multi_modal_data" in prompt:
        raise InvalidRequestError("'messages' cannot go with 'multi_modal_data'. Put the images in the messages.")
    if _images_of(prompt) and "prompt_token_ids" in prompt:
        raise InvalidRequestError("'multi_modal_data' goes with the text in 'prompt', not with 'prompt_token_ids'.")
    if "prompt_token_ids" in prompt and isinstance(prompt.get("messages"), list | tuple):
        images: list[Any] = []
        for number, message in enumerate(prompt["messages"]):
            normalize_message(message, number, False, images)
        if images:
            raise InvalidRequestError("'prompt_token_ids' would replace 'messages' and their images. Give only one.")
    return prompt


def _checked_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidRequestError(f"'prompt' must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"The prompt has a lone surrogate at character {error.start}.") from None
    return text


def _images_of(prompt: dict[str, Any]) -> list[Any]:
    def listed(items: Any) -> list[Any]:
        is_several = isinstance(items, list | tuple) or getattr(items, "ndim", 0) == 4
        return list(items) if is_several else [] if items is None else [items]

    media = prompt.get("multi_modal_data", {})
    if not isinstance(media, Mapping):
        raise InvalidRequestError("multi_modal_data must be a dict such as {'image': [...]}.")
    if others := [key for key in media if key != "image" and listed(media[key])]:
        raise InvalidRequestError(f"multi_modal_data takes only 'image', not {others[0]!r}.")
    return listed(media.get("image"))


def _integers(values: Any) -> list[int]:
    try:
        if not isinstance(values, bytes | bytearray | set):
            return [operator.index(value) for value in values]
    except TypeError:
        pass
    raise InvalidRequestError(f"A prompt is a string, a list of integer token ids or a dict, not {values!r:.60}.")
