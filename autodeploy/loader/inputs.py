"""Loads the tokenizer and the input processor."""

from collections.abc import Callable
from typing import Any, NamedTuple

from autodeploy.config.llm_args import LlmArgs
from autodeploy.factories import ModelFactory
from autodeploy.inputs.hf_processor import Processed
from autodeploy.inputs.processor import ADInputProcessor, InputProcessor
from autodeploy.loader.compile_cache import CompileCacheEntry


class Inputs(NamedTuple):
    """What turns a prompt into token ids."""

    tokenizer: Any  # None with `skip_tokenizer_init`.
    input_processor: InputProcessor
    make_example: Callable[[], Processed] | None  # Makes the prompt that images are verified on, if they are taken.


def open_inputs(args: LlmArgs, factory: ModelFactory) -> Inputs:
    """Loads the tokenizer and the processor that the options and the factory name."""
    tokenizer = None
    processor: Any = None
    if not args.skip_tokenizer_init:
        factory.tokenizer_class = CompileCacheEntry(args, factory).tokenizer_class()
        tokenizer = args.tokenizer
        if isinstance(tokenizer, str | None):  # Otherwise the user has given the object itself.
            tokenizer = factory.init_tokenizer()
        processor = factory.init_processor()

    takes_images = getattr(processor, "image_processor", None) is not None
    has_tokenizer_options = args.tokenizer is not None or args.tokenizer_revision or args.tokenizer_kwargs
    if takes_images and has_tokenizer_options:
        processor.tokenizer = tokenizer  # The processor has loaded its own, without those options.
    base = ADInputProcessor(
        tokenizer, processor, allow_special_tokens=args.allow_special_tokens, max_image_pixels=args.max_image_pixels
    )
    make_example = base.example if takes_images else None
    return Inputs(tokenizer, factory.init_input_processor(base), make_example)
