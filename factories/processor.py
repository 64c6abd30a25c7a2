"""Loads a checkpoint's processor, also without torchvision if only its video processor needs that."""

from typing import Any


def load_processor(folder: Any, config: Any, trust_remote_code: bool) -> Any:
    """Loads a processor with `AutoProcessor`. If that fails, it tries again without the video processor."""
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError):
        processor_class = PROCESSOR_MAPPING.get(type(config), None)
        if processor_class is None or "video_processor" not in processor_class.get_attributes():
            raise

    class WithoutVideo(processor_class):  # type: ignore[misc,valid-type]
        """A processor that accepts None as its video processor."""

        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            if name == "video_processor":
                return None
            return super().check_argument_for_proper_class(name, argument)

    class Loader(processor_class):  # type: ignore[misc,valid-type]
        """Builds a `WithoutVideo`. transformers loads the parts that this class names, and calls it with them."""

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in processor_class.get_attributes() if name != "video_processor"]

        def __new__(cls, *parts: Any, **fields: Any) -> Any:
            fields |= dict(zip(cls.get_attributes(), parts, strict=False))
            fields["video_processor"] = None
            return WithoutVideo(**fields)

    return Loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
