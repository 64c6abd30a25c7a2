"""How a deployment takes images, or why it takes none."""

from dataclasses import dataclass

from torch import Tensor

from autodeploy.engine.multimodal.inputs import MultimodalInputs, lay_out
from autodeploy.errors import InvalidRequestError, describe
from autodeploy.factories.vision import Vision


@dataclass(frozen=True)
class MultimodalSupport:
    unsupported_reason: str | None = None  # Why it takes none.
    vision: Vision | None = None  # None in transformers mode, where the module does it all.
    longest_span: int = 0  # Of tokens that see one another.

    def build_inputs(self, token_ids: list[int], data: dict[str, Tensor], salt: bytes) -> MultimodalInputs:
        if self.unsupported_reason:
            raise InvalidRequestError(f"This deployment takes text only, because {self.unsupported_reason}.")
        if self.vision is None:
            return MultimodalInputs(spans=[range(len(token_ids))], module_inputs=data)
        try:
            return lay_out(self.vision, token_ids, data, salt, self.longest_span)
        except InvalidRequestError:
            raise
        except Exception as error:  # The model's own code works out the positions.
            raise InvalidRequestError(
                f"The model cannot place these images ({describe(error)}). Send them in 'messages', or give each"
                " placeholder the start and end tokens that the chat template does. Check 'mm_processor_kwargs' too."
            ) from error


TEXT_ONLY = MultimodalSupport("its model takes no multimodal_data")
