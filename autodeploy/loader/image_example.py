"""The prompt with one small image on which a model's support for images is verified."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from autodeploy.engine.multimodal.support import TEXT_ONLY
from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.hf_processor import Processed

logger = logging.getLogger(__name__)

NUM_DECODED = 2  # Verification ends with this many tokens that run one at a time, as generated ones do.


@dataclass(frozen=True)
class ImageExample:
    """The outcome of making that prompt. A model takes images only if they can be verified."""

    prompt: Processed | None
    unsupported_reason: str | None = None  # Why there is no prompt, and so why the model takes text only.

    def limited_to(self, max_seq_len: int, model: str) -> "ImageExample":
        """Returns this example if it fits in `max_seq_len` tokens, and else one with no prompt."""
        if self.prompt is None:
            return self
        length = len(self.prompt.token_ids) + NUM_DECODED
        if length <= max_seq_len:
            return self
        reason = f"the prompt that verifies images has {length} tokens, and max_seq_len is {max_seq_len}"
        warn_text_only(model, reason)
        return ImageExample(None, reason)


def make_image_example(model: str, make_prompt: Callable[[], Processed] | None) -> ImageExample:
    """Runs the model's processor on a small image. `make_prompt` is None for a model that takes none."""
    if make_prompt is None:
        return ImageExample(None, TEXT_ONLY.unsupported_reason)
    try:
        return ImageExample(make_prompt())
    except InvalidRequestError as error:
        reason = f"its processor fails on a plain image: {str(error).rstrip('.')}"
        warn_text_only(model, reason)
        return ImageExample(None, reason)


def warn_text_only(model: str, reason: str) -> None:
    """Tells the user that a model which was made for images will take none."""
    logger.warning("%r takes text only, because %s.", model, reason)
