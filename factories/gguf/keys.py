"""The keys of a GGUF file that belong to its architecture."""

from collections.abc import Mapping
from typing import Any

import numpy

from autodeploy.errors import CheckpointError
from autodeploy.factories.gguf.file import GgufFile


class Keys:
    """Hands out each key once, without its prefix, so that those that nothing has taken can be refused."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._prefix = f"{file.architecture}."
        self._values = {}
        for key, value in file.metadata.items():
            if key.startswith(self._prefix):
                self._values[key.removeprefix(self._prefix)] = _as_written(value)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def unsupported(self, key: str, value: Any) -> CheckpointError:
        """Returns the error for a value that no config can stand for."""
        return self._file.error(
            f"sets {self._prefix}{key} to {value!r:.80}, which is not supported. Use the model's safetensors checkpoint"
        )

    def take_any(self, key: str, default: Any = None) -> Any:
        """Returns a value as it is, which may be a list."""
        return self._values.pop(key, default)

    def take(self, key: str, default: Any = None) -> Any:
        """Returns a single value. A list must have the same for all layers."""
        return self.only_value(key, self.take_any(key, default))

    def require(self, key: str) -> Any:
        """Like `take`, for a key that must be there."""
        if key not in self:
            raise self._file.error(f"lacks the key {self._prefix}{key}. Convert the model again")
        return self.take(key)

    def expect(self, key: str, expected: Any) -> None:
        """Refuses any other value of a key. It may be absent."""
        value = self.take(key, expected)
        if value != expected:
            raise self.unsupported(key, value)

    def only_value(self, key: str, values: Any) -> Any:
        """Returns the value that some layers all have for a key."""
        if not isinstance(values, list):
            return values
        if len(set(values)) != 1:
            raise self.unsupported(key, values)
        return values[0]

    def refuse_rest(self, neutral_values: Mapping[str, Any]) -> None:
        """Refuses a key that is left, unless it has its neutral value. Where none is listed, that is 0 or empty."""
        for key, value in self._values.items():
            is_neutral = value == neutral_values[key] if key in neutral_values else not value
            if not is_neutral:
                raise self.unsupported(key, value)


def _as_written(value: Any) -> Any:
    """Returns a float32 as the shortest decimal that rounds to it, such as 1e-05. Other values stay as they are."""
    if isinstance(value, float):
        return float(str(numpy.float32(value)))
    return value
