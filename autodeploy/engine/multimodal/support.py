"""How a loaded model takes images, or why it takes none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.engine.multimodal.inputs import MultimodalInputs, build_graph_inputs
from autodeploy.errors import InvalidRequestError, describe

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.factories.vision import Vision


@dataclass(frozen=True)
class MultimodalSupport:
    """A model's support for images, which turns the processor's output into `MultimodalInputs`."""

    unsupported_reason: str | None = None  # Why it takes none.
    vision: Vision | None = None  # None in transformers mode, where the module does it all.
    longest_span: int = 0  # The most tokens with bidirectional attention that a step has room for.

    def build_inputs(self, token_ids: list[int], data: dict[str, Tensor], salt: bytes) -> MultimodalInputs:
        """Matches a prompt's images with its placeholder tokens.

        Args:
            token_ids: The prompt, with its placeholders expanded.
            data: The tensors that the model's processor made of the images.
            salt: The request's cache salt, which keeps its cached features apart from those of others.

        Raises:
            InvalidRequestError: If the model takes no images, or these do not fit the prompt.
        """
        if self.unsupported_reason:
            raise InvalidRequestError(f"This LLM takes text only, because {self.unsupported_reason}.")
        if self.vision is None:
            return MultimodalInputs(spans=[range(len(token_ids))], module_inputs=data)
        try:
            return build_graph_inputs(self.vision, token_ids, data, salt, self.longest_span)
        except InvalidRequestError:
            raise
        except Exception as error:  # The model's own code works out the positions.
            raise InvalidRequestError(
                f"The model cannot place these images ({describe(error)}). Send them in 'messages', or give each"
                " placeholder the start and end tokens that the chat template does. Check 'mm_processor_kwargs' too."
            ) from error


TEXT_ONLY = MultimodalSupport("its model takes no multimodal_data")
