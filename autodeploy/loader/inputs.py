"""Loads the tokenizer and the input processor."""

from collections.abc import Callable
from typing import Any

from autodeploy.config.llm_args import LlmArgs
from autodeploy.factories import ModelFactory
from autodeploy.inputs.hf_processor import Processed
from autodeploy.inputs.processor import ADInputProcessor, InputProcessor
from autodeploy.loader.compile_cache import CompileCacheEntry


def open_inputs(args: LlmArgs, factory: ModelFactory) -> tuple[Any, InputProcessor, Callable[[], Processed] | None]:
    """The tokenizer, the input processor, and what makes the prompt that images are verified on."""
    tokenizer = None
    processor: Any = None
    if not args.skip_tokenizer_init:
        factory.tokenizer_class = CompileCacheEntry(args, factory).tokenizer_class()
        tokenizer = factory.init_tokenizer() if isinstance(args.tokenizer, str | None) else args.tokenizer
        processor = factory.init_processor()
    takes_images = getattr(processor, "image_processor", None) is not None
    if takes_images and (args.tokenizer is not None or args.tokenizer_revision or args.tokenizer_kwargs):
        processor.tokenizer = tokenizer
    input_processor = ADInputProcessor(tokenizer, processor)
    example = input_processor.example if takes_images else None
    if hasattr(factory, "init_input_processor"):
        input_processor = factory.init_input_processor(input_processor)
    return tokenizer, input_processor, example
