"""The part of graph mode that is about images: loads the vision encoder, and verifies the model on an image."""

import copy
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from autodeploy.backends.encoder_kernels import EncoderKernels
from autodeploy.backends.tf32 import ieee_matmuls
from autodeploy.core.long_context_rope import with_last_positions
from autodeploy.core.report import Report
from autodeploy.core.step_input import StepInput
from autodeploy.engine.multimodal.encoder import CACHE_BYTES, VisionEncoder
from autodeploy.errors import DeploymentError, describe
from autodeploy.factories.vision import Vision
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader import vision_encoder
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.loader.verification.multimodal import blaming_the_image, probe_for_graph
from autodeploy.plan import Plan
from autodeploy.platforms import Platform
from autodeploy.platforms.cuda import CudaPlatform

logger = logging.getLogger(__name__)


def encoder_dtype(platform: Platform) -> torch.dtype:
    """Returns the dtype of the vision encoder's weights, which is that of the text model's activations."""
    return torch.float32 if platform.name == "cpu" else platform.held_dtype


class VisionLoader:
    """Holds what the model's own code gave for the example image, and does the stages' work on images with it."""

    def __init__(
        self, vision: Vision, prompt: Processed, read: Callable[[str], Tensor], platform: Platform, position_axes: int
    ) -> None:
        """Runs the model's own code on the prompt. `read` gives a weight in floats."""
        self._vision = vision
        self._prompt = prompt
        self._read = read
        self._platform = platform
        self._position_axes = position_axes
        self._has_long_context_rope = False  # Only the export tells, which comes later.
        self._probe = probe_for_graph(vision, prompt, read)
        self.multimodal = self._probe.multimodal

    def fit_to(self, plans: list[Plan], has_long_context_rope: bool) -> None:
        """Takes in how the export counts positions, and tells each rank's attention which tokens see ahead."""
        self._has_long_context_rope = has_long_context_rope
        if not self._probe.full_layers_are_causal:
            return
        for plan in plans:
            for node in plan.runtime_nodes():
                if node.op == "paged_attention" and not node["window"]:
                    node.args["always_causal"] = True

    def load_encoder(self, report: Report) -> VisionEncoder:
        """Loads the encoder that serves: on the kernels if it passes verification there, and else in PyTorch."""
        encoder = self._load_best_encoder(report)
        encoder.load_again = self._reading(dict[str, Tensor]().__getitem__)._load_again  # It must not keep `read`.
        return encoder

    def _reading(self, read: Callable[[str], Tensor]) -> "VisionLoader":
        loader = copy.copy(self)
        loader._read = read
        return loader

    @torch.no_grad()
    def _load_again(self, read: Callable[[str], Tensor]) -> VisionEncoder:
        return self._reading(read)._load_best_encoder(Report(self._platform.args.model))

    def _load_best_encoder(self, report: Report) -> VisionEncoder:
        dtype = encoder_dtype(self._platform)
        kernels = self._platform.encoder_kernels()
        reason = "the kernels are not in use"
        if kernels:
            try:
                return self._load_on_kernels(kernels, dtype, report)
            except Exception as error:  # One that is not about the kernels will come again in PyTorch.
                logger.debug("The vision encoder failed on the kernels.", exc_info=True)
                reason = str(error) if isinstance(error, DeploymentError) else f"it fails on ours ({describe(error)})"
            logger.warning("The vision encoder runs on PyTorch's kernels, because %s.", reason)
        del kernels  # They hold the weights.
        report.vision_fallback_reason = reason
        report.memory["tower"] = self._vision.num_weights * dtype.itemsize
        return self._load_encoder(dtype)

    def _load_on_kernels(self, kernels: EncoderKernels, dtype: torch.dtype, report: Report) -> VisionEncoder:
        platform = self._platform
        tile = self.multimodal.build_inputs(self._probe.prompt.token_ids, self._probe.prompt.data, b"").tiles[0]
        reference = vision_encoder.run_reference(self._vision, tile.inputs, self._read)
        with_attention = platform.args.attn_backend != "torch"
        loaded = vision_encoder.load_on_kernels(
            self._vision, reference, self._read, kernels, platform.device, dtype, with_attention
        )
        report.vision_kernels = loaded.counts
        report.memory["tower"] = loaded.weight_bytes
        return VisionEncoder(loaded.encode)

    def float32_steps(self, max_tokens: int) -> list[StepInput]:
        """Returns the example's steps with features from a float32 encoder, which is freed again at once."""
        with ieee_matmuls:
            return self._steps(self._load_encoder(torch.float32), max_tokens)

    def reserved_bytes(self, encoder: VisionEncoder, max_tokens: int) -> int:
        """Returns the GPU memory to keep out of the KV cache, for the encoder's work and its cache of features."""
        if not isinstance(self._platform, CudaPlatform):
            return 0
        return self._platform.gpu.peak_memory(lambda: self._steps(encoder, max_tokens)) + CACHE_BYTES

    def verify(
        self, verifier: LogitsVerifier, encoder: VisionEncoder, max_tokens: int, float32_steps: list[StepInput] | None
    ) -> float:
        """Runs the example through the encoder and the program, and returns the largest error of any logprob."""
        with blaming_the_image():
            steps = self._steps(encoder, max_tokens)
            return verifier.check(steps, self._probe.expected, self._run_reference, None, float32_steps)

    def _run_reference(self) -> Tensor:
        return probe_for_graph(self._vision, self._prompt, self._read).expected

    def _load_encoder(self, dtype: torch.dtype) -> VisionEncoder:
        return VisionEncoder(self._vision.load_tower(self._read, self._platform.device, dtype))

    def _steps(self, encoder: VisionEncoder, max_tokens: int) -> list[StepInput]:
        axes = 2 if self._has_long_context_rope else self._position_axes
        steps = self._probe.steps(encoder, self._platform.cache.block_size, max_tokens, axes)
        if self._has_long_context_rope:  # The reference has run all the tokens in one pass.
            for step in steps:
                step.set_positions(with_last_positions(step.positions[::2], len(self._prompt.token_ids)))
        return steps
