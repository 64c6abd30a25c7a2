"""Runs the model's own code on one small image, to learn how it takes images and which logits to expect."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from autodeploy.core.step_input import StepInput
from autodeploy.engine.multimodal.encoder import VisionEncoder
from autodeploy.engine.multimodal.inputs import consecutive_runs
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.errors import DeploymentError
from autodeploy.factories.vision import DEEPSTACK_INPUT, Vision
from autodeploy.graph.lazy_weights import with_streamed_weights
from autodeploy.inputs.hf_processor import Processed, with_tokens
from autodeploy.loader.image_example import NUM_DECODED


@dataclass
class ImageProbe:
    """A prompt with an image, the tokens that follow it, and the logits that the model's own code gives for them."""

    multimodal: MultimodalSupport
    prompt: Processed
    decoded_ids: list[int]
    expected: Tensor  # The logits of the prompt's last token and of the decoded ones.
    full_layers_are_causal: bool = False  # Only in the windowed layers do the tokens of an image see one another.

    def steps(self, encoder: VisionEncoder | None, block_size: int, max_tokens: int, axes: int) -> list[StepInput]:
        """Returns the steps that the engine would run: the prompt in chunks of `max_tokens`, and then the decodes."""
        prompt_ids = self.prompt.token_ids
        token_ids = prompt_ids + self.decoded_ids
        inputs = self.multimodal.build_inputs(prompt_ids, self.prompt.data, b"")
        while encoder and (tiles := inputs.unencoded_tiles(0)):
            encoder.encode_next(tiles)

        stops = {_outside_spans(stop, inputs.spans) for stop in range(max_tokens, len(prompt_ids), max_tokens)}
        stops.update(range(len(prompt_ids), len(token_ids) + 1))
        num_blocks = -(-len(token_ids) // block_size)
        steps = []
        start = 0
        for stop in sorted(stops):
            step = StepInput(block_size)
            num_logits = int(stop >= len(prompt_ids))
            step.add(token_ids[start:stop], start, range(num_blocks), num_logits, axes)
            inputs.add_to_step(step)
            steps.append(step)
            start = stop
        return steps


@contextmanager
def blaming_the_image() -> Iterator[None]:
    """Makes a `DeploymentError` in the block say that it came with an image."""
    try:
        yield
    except DeploymentError as error:
        error.args = (f"with an image, {error}",)
        raise


def probe_for_graph(vision: Vision, example: Processed, read: Callable[[str], Tensor]) -> ImageProbe:
    """Runs the model's own forward pass, and learns from what reaches its text model how it attends to an image.

    Raises:
        DeploymentError: The text model takes an image in a way that graph mode cannot follow.
    """
    vision.check()
    token_ids = example.token_ids
    logits, decoder_inputs = _run_forward(vision.module, example, read)

    # Rounding to 16 bits could hide a fault in the inputs, the positions or the mask from a comparison of logprobs.
    if vision.deepstack_layers:
        decoder_inputs.pop(DEEPSTACK_INPUT, None)
    _check_decoder_inputs(decoder_inputs, example)
    positions = vision.positions(token_ids, example.data)[0]
    _check_positions(decoder_inputs.get("position_ids"), positions, len(token_ids))
    image_spans = consecutive_runs([row for row, token in enumerate(token_ids) if token == vision.token_id])
    longest_span = max(map(len, image_spans)) * 5 // 4  # Some processors give a few more tokens to other shapes.
    masks: Any = decoder_inputs.get("attention_mask")
    full_layers_are_causal = False
    if isinstance(masks, dict) and masks.keys() == {"full_attention", "sliding_attention"}:
        full_layers_are_causal = not _is_bidirectional(masks["full_attention"], image_spans)
    if not _is_bidirectional(masks["sliding_attention"] if full_layers_are_causal else masks, image_spans):
        longest_span = 0

    # The example's last tokens are taken off the prompt, and run as decodes.
    replacements = [[token] for token in token_ids[:-NUM_DECODED]] + [[]] * NUM_DECODED
    return ImageProbe(
        multimodal=MultimodalSupport(None, vision, longest_span),
        prompt=with_tokens(example, replacements),
        decoded_ids=token_ids[-NUM_DECODED:],
        expected=logits[0, -NUM_DECODED - 1 :].clone(),
        full_layers_are_causal=full_layers_are_causal and longest_span > 0,
    )


def probe_for_module(module: Any, example: Processed, device: torch.device, dtype: torch.dtype) -> ImageProbe:
    """Runs transformers' own `generate`, since only that knows how an image's inputs go on after the prompt."""
    input_ids = torch.tensor([example.token_ids], device=device)
    data = {}
    for name, tensor in example.data.items():
        data[name] = tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)
    output = module.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        **data,
        do_sample=False,
        num_beams=1,
        min_new_tokens=NUM_DECODED + 1,
        max_new_tokens=NUM_DECODED + 1,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    decoded_ids = output.sequences[0, -NUM_DECODED - 1 : -1].tolist()
    return ImageProbe(MultimodalSupport(), example, decoded_ids, torch.cat(output.logits))


def _outside_spans(stop: int, spans: list[range]) -> int:
    """Moves the end of a chunk that would split a span to the end of that span."""
    for span in spans:
        if span.start < stop < span.stop:
            return span.stop
    return stop


def _run_forward(module: Any, example: Processed, read: Callable[[str], Tensor]) -> tuple[Tensor, dict[str, Any]]:
    """Returns the module's logits for the example, and the keyword arguments that it gave its text model."""
    decoder_inputs: dict[str, Any] = {}

    def record(decoder: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        decoder_inputs.update(kwargs)

    input_ids = torch.tensor([example.token_ids])
    with module.get_decoder().register_forward_pre_hook(record, with_kwargs=True), with_streamed_weights(module, read):
        output = module(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, **example.data)
    return output.logits, decoder_inputs


def _check_decoder_inputs(decoder_inputs: dict[str, Any], example: Processed) -> None:
    """Raises unless each float tensor that reaches the text model has a row per token, as the embeddings do."""
    for name in sorted(decoder_inputs.keys() - example.data.keys() - {"attention_mask"}):
        for leaf in tree_leaves(decoder_inputs[name]):
            is_float = isinstance(leaf, Tensor) and leaf.is_floating_point()
            if is_float and leaf.shape[:2] != (1, len(example.token_ids)):
                raise DeploymentError(f"its text model takes {name} from an image, besides the embeddings")


def _check_positions(models_own: Tensor | None, computed: Tensor | None, length: int) -> None:
    """Raises unless the model's own position ids are those that the engine computes, up to a constant."""
    if models_own is None:
        return
    by_axis = torch.arange(length)[None] if computed is None else computed.T
    # Some models count from 1. Others put a plain count before their axes.
    offsets = models_own.reshape(-1, length)[-len(by_axis) :] - by_axis
    if not offsets.diff().eq(0).all():
        raise DeploymentError("it gives the tokens of an image positions that are not known")


def _is_bidirectional(masks: Any, image_spans: list[range]) -> bool:
    """Returns whether the tokens of an image all see one another. Otherwise attention is causal."""
    kinds = set()
    for mask in tree_leaves(masks):
        if isinstance(mask, Tensor) and mask.ndim == 4:
            kinds.add(_kind_of_mask(mask[0, 0], image_spans))
    if "other" in kinds or len(kinds) > 1:
        raise DeploymentError(
            "with an image, its attention is neither causal nor bidirectional inside it on every layer"
        )
    return "bidirectional" in kinds


def _kind_of_mask(mask: Tensor, image_spans: list[range]) -> str:
    is_visible = mask if mask.dtype == torch.bool else mask == 0
    sees_ahead = is_visible.triu(1)
    if not sees_ahead.any():
        return "causal"
    in_one_image = torch.zeros_like(sees_ahead)
    for span in image_spans:
        in_one_image[span.start : span.stop, span.start : span.stop] = True
    if sees_ahead.equal(in_one_image.triu(1)):
        return "bidirectional"
    return "other"
