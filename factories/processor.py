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
        @classmethod
        def get_attributes(cls) -> list[str]:
            return [name for name in kind.get_attributes() if name != "video_processor"]

    return WithoutVideo.from_pretrained(folder, trust_remote_code=trust_remote_code)
