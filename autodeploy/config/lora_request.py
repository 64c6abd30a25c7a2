"""How a request names its adapter."""

import os
import re
from dataclasses import dataclass

from autodeploy.errors import OptionError


@dataclass
class LoRARequest:
    """`lora_path` is a PEFT folder or a Hub name. It may be left out for a name or an id that the LLM knows."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self) -> None:
        if isinstance(self.lora_path, os.PathLike | None):
            self.lora_path = os.fspath(self.lora_path or "")
        kinds = {"lora_name": str, "lora_int_id": int, "lora_path": str}
        for name, kind in kinds.items():
            if not isinstance(value := getattr(self, name), kind):
                raise OptionError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
        if self.lora_ckpt_source != "hf":
            raise OptionError(
                f"lora_ckpt_source={self.lora_ckpt_source!r} is not supported. Convert it to PEFT's form."
            )
        path = self.lora_path
        if path and not os.path.exists(os.path.expanduser(path)) and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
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
