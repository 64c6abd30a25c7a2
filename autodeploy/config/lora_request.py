"""How a request names its LoRA adapter."""

import os
import re
from dataclasses import dataclass

from autodeploy.errors import OptionError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass
class LoRARequest:
    """The LoRA adapter that a request runs with.

    Args:
        lora_name: The adapter's name.
        lora_int_id: The adapter's numeric id.
        lora_path: A PEFT folder or a Hub name. It may be left out if the LLM already knows the name or the id.
        lora_ckpt_source: The adapter's format. Only "hf", which is PEFT's, is supported.

    Raises:
        OptionError: A field has the wrong type, the format is not supported, or the path cannot name an adapter.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike | None):
            self.lora_path = os.fspath(self.lora_path or "")
        types = {"lora_name": str, "lora_int_id": int, "lora_path": str}
        for name, expected in types.items():
            value = getattr(self, name)
            if not isinstance(value, expected):
                raise OptionError(f"{name} must be of type {expected.__name__}, not {type(value).__name__}.")
        if self.lora_ckpt_source != "hf":
            raise OptionError(
                f"lora_ckpt_source={self.lora_ckpt_source!r} is not supported. Convert it to PEFT's format."
            )
        path = self.lora_path
        if path and not os.path.exists(os.path.expanduser(path)) and not _HUB_NAME.fullmatch(path):
            raise OptionError(f"lora_path {path!r} is neither an existing folder nor a Hub name like 'owner/adapter'.")

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path

    @property
    def ckpt_source(self) -> str:
        return self.lora_ckpt_source
