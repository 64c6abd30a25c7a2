"""The part of graph mode that is about images: loads the vision encoder, and verifies the model on an image."""

from collections.abc import Callable

import torch
from torch import Tensor

from autodeploy.backends.tf32 import ieee_matmuls
from autodeploy.core.step_input import StepInput
from autodeploy.engine.multimodal.encoder import CACHE_BYTES, VisionEncoder
from autodeploy.factories.vision import Vision
from autodeploy.inputs.hf_processor import Processed
from autodeploy.loader.verification.logits import LogitsVerifier
from autodeploy.loader.verification.multimodal import blaming_the_image, probe_for_graph
from autodeploy.platforms import Platform
from autodeploy.platforms.cuda import CudaPlatform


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
        self._probe = probe_for_graph(vision, prompt, read)
        self.multimodal = self._probe.multimodal

    def load_encoder(self) -> VisionEncoder:
        """Reads the weights of the encoder that serves."""
        return self._load_encoder(encoder_dtype(self._platform))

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
        return self._probe.steps(encoder, self._platform.cache.block_size, max_tokens, self._position_axes)
