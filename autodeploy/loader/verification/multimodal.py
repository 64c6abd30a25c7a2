"""The proof, on one small image, that a deployment takes images as the model does."""

import logging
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
from autodeploy.engine.multimodal.support import TEXT_ONLY, MultimodalSupport
from autodeploy.errors import DeploymentError, InvalidRequestError
from autodeploy.factories.vision import Vision
from autodeploy.graph.lazy_weights import with_streamed_weights
from autodeploy.inputs.hf_processor import Processed, with_tokens

logger = logging.getLogger(__name__)

_DECODED = 2  # The probe's last tokens run one at a time, as generated ones do.


def example_for(model: str, make: Callable[[], Processed] | None) -> Processed | MultimodalSupport:
    """The prompt to verify images on, or else the sight that refuses them."""
    try:
        return make() if make else TEXT_ONLY
    except InvalidRequestError as error:
        return without_images(model, f"its processor fails on a plain image: {str(error).rstrip('.')}")


def fitted(model: str, example: Processed | MultimodalSupport, seq_len: int) -> Processed | MultimodalSupport:
    if isinstance(example, Processed) and (length := len(example.token_ids) + _DECODED) > seq_len:
        return without_images(
            model, f"the prompt that verifies images has {length} tokens, and max_seq_len is {seq_len}"
        )
    return example


def without_images(model: str, reason: str) -> MultimodalSupport:
    logger.warning("%r takes text only, because %s.", model, reason)
    return MultimodalSupport(reason)


@dataclass
class ImageVerifier:
    multimodal: MultimodalSupport
    prompt: Processed
    later_ids: list[int]
    expected: Tensor  # The logits of the prompt's last token and of the later ones.

    def steps(self, tower: VisionEncoder | None, block_size: int, max_tokens: int, axes: int) -> list[StepInput]:
        prompt = self.prompt.token_ids
        media = self.multimodal.build_inputs(prompt, self.prompt.data, b"")
        token_ids = prompt + self.later_ids
        while tower and (tiles := media.unencoded_tiles(0)):
            tower.encode_next(tiles)
        even = range(max_tokens, len(prompt), max_tokens)
        cuts = [next((span.stop for span in media.spans if cut in span[1:]), cut) for cut in even]
        start = 0
        steps = []
        block_table = range(-(-len(token_ids) // block_size))
        for stop in sorted({*cuts, *range(len(prompt), len(token_ids) + 1)}):
            step = StepInput(block_size)
            step.add(token_ids[start:stop], start, block_table, int(stop >= len(prompt)), axes)
            media.add_to_step(step)
            steps.append(step)
            start = stop
        return steps


@contextmanager
def blaming_the_image() -> Iterator[None]:
    try:
        yield
    except DeploymentError as error:
        error.args = (f"with an image, {error}",)
        raise


def probe_for_graph(vision: Vision, example: Processed, read: Callable[[str], Tensor]) -> ImageVerifier:
    """Runs the model's own forward pass, and learns from what reaches its text model how it attends to an image."""
    vision.check()
    seen: dict[str, Any] = {}
    token_ids = example.token_ids
    module = vision.module
    ids = torch.tensor([token_ids])
    with (
        module.get_decoder().register_forward_pre_hook(lambda _, __, kwargs: seen.update(kwargs), with_kwargs=True),
        with_streamed_weights(module, read),
    ):
        logits = module(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **example.data).logits
    # Rounding to 16 bits could hide these three faults from a comparison of logprobs.
    _check_inputs(seen, example)
    _check_positions(seen.get("position_ids"), vision.positions(token_ids, example.data)[0], len(token_ids))
    runs = consecutive_runs([row for row, token in enumerate(token_ids) if token == vision.token_id])
    longest = max(map(len, runs)) * 5 // 4  # Some processors give a few more tokens to images of other shapes.
    multimodal = MultimodalSupport(None, vision, longest if _is_two_way(seen.get("attention_mask"), runs) else 0)
    prompt = with_tokens(example, [[token] for token in token_ids[:-_DECODED]] + [[]] * _DECODED)
    return ImageVerifier(multimodal, prompt, token_ids[-_DECODED:], logits[0, -_DECODED - 1 :].clone())


def _check_inputs(seen: dict[str, Any], example: Processed) -> None:
    for name in sorted(seen.keys() - example.data.keys() - {"attention_mask"}):
        floats = [x for x in tree_leaves(seen[name]) if isinstance(x, Tensor) and x.is_floating_point()]
        if any(x.shape[:2] != (1, len(example.token_ids)) for x in floats):
            raise DeploymentError(f"its text model takes {name} from an image, besides the embeddings")


def _check_positions(theirs: Tensor | None, ours: Tensor | None, length: int) -> None:
    ours = torch.arange(length)[None] if ours is None else ours.T
    # Some models count from 1. Others put a plain count before their axes.
    if theirs is not None and not (theirs.reshape(-1, length)[-len(ours) :] - ours).diff().eq(0).all():
        raise DeploymentError("it gives the tokens of an image positions that are not known")


def _is_two_way(masks: Any, runs: list[range]) -> bool:
    kinds = set()
    for mask in tree_leaves(masks):
        if isinstance(mask, Tensor) and mask.ndim == 4:
            ahead = (mask[0, 0] if mask.dtype == torch.bool else mask[0, 0] == 0).triu(1)
            inside = torch.zeros_like(ahead)
            for run in runs:
                inside[run.start : run.stop, run.start : run.stop] = True
            kinds.add("causal" if not ahead.any() else "two-way" if ahead.equal(inside.triu(1)) else "other")
    if "other" in kinds or len(kinds) > 1:
        raise DeploymentError(
            "with an image, its attention is neither causal nor bidirectional inside it on every layer"
        )
    return "two-way" in kinds


def probe_for_module(module: Any, example: Processed, device: torch.device, dtype: torch.dtype) -> ImageVerifier:
    """Runs transformers' own `generate`, since only that knows how an image's inputs go on after the prompt."""
    ids = torch.tensor([example.token_ids], device=device)
    data = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in example.data.items()}
    options = {"do_sample": False, "num_beams": 1, "min_new_tokens": _DECODED + 1, "max_new_tokens": _DECODED + 1}
    options |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = module.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **data, **options)
    return ImageVerifier(
        MultimodalSupport(), example, output.sequences[0, -_DECODED - 1 : -1].tolist(), torch.cat(output.logits)
    )
