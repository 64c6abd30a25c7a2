"""Loads a checkpoint's processor, without torchvision where only its video half needs that."""

from typing import Any


def load_processor(folder: Any, config: Any, trust_remote_code: bool) -> Any:
    from transformers import PROCESSOR_MAPPING, AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError):
        kind = PROCESSOR_MAPPING.get(type(config), None)
        if kind is None or "video_processor" not in kind.get_attributes():
            raise

    class WithoutVideo(kind):  # type: ignore[misc,valid-type]
        def check_argument_for_proper_class(self, name: str, argument: Any) -> Any:
            return None if name == "video_processor" else super().check_argument_for_proper_class(name, argument)

    class Loader(kind):  # type: ignore[misc,valid-type]
        """transformers loads the parts that this class names, and calls it with them."""

        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != "video_processor"]

        def __new__(cls, *parts: Any, **fields: Any) -> Any:
            fields |= dict(zip(cls.get_attributes(), parts, strict=False))
            return WithoutVideo(**fields | {"video_processor": None})

    return Loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
