"""Checks `mm_processor_kwargs`, the options that a prompt gives to the model's image processor."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from autodeploy.errors import InvalidRequestError, suggestion

# Pixels are scaled once.
_RESERVED = {"return_tensors", "device", "data_format", "input_data_format", "do_rescale"}
# Each turns the splitting of an image into crops on or off.
_TILING = {"do_image_splitting", "crop_to_patches", "do_pan_and_scan", "split_image", "slice_mode"}
# Each bounds the pixels, the crops or the tokens of an image, so that a lower value never makes more work.
_BUDGET = re.compile(
    r"(min|max)_(pixels|(num_)?(patches|tiles)|image_(tokens|tiles)|soft_tokens|crops|slice_nums)"
    r"|pan_and_scan_max_num_crops"
)
# The server's limit on pixels counts images as they are sent. So a client may have none enlarged beyond this.
_MAX_UPSCALED_PIXELS = 2**20


def without_tiling(processor: Any) -> dict[str, bool]:
    """Returns the options under which the processor splits no image into crops."""
    return dict.fromkeys(_known_options(processor) & _TILING, False)


def check_options(processor: Any, options: Any) -> None:
    """Raises `InvalidRequestError` for an option that the image processor lacks, and for a size far above its own."""
    if not isinstance(options, Mapping):
        raise InvalidRequestError("'mm_processor_kwargs' must be a dict.")
    known = _known_options(processor)
    for name, value in options.items():
        if name not in known:
            raise InvalidRequestError(f"The image processor takes no option {name!r}.{suggestion(str(name), known)}")
        # Sizes and counts of crops decide how much memory the processor takes.
        if _BUDGET.fullmatch(name) or re.search("size|pixels|patches|tiles|crops", name):
            limit = _limit(processor, name)
            if limit and max(_numbers(value), default=0) > limit:
                raise InvalidRequestError(f"The option {name!r} may be at most {limit:,}, twice the model's own.")


def check_untrusted_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Allows only the options under which the work for an image stays bounded, and raises for any other.

    With the others, a small value is as bad as a large one: a tile of one pixel makes millions of tiles.
    """
    allowed = {name for name in _known_options(processor) if name in _TILING or _is_budget(processor, name)}
    for name, value in options.items():
        if name not in allowed:
            raise InvalidRequestError(
                f"The server takes no {name[:80]!r} in mm_processor_kwargs. For this model it takes:"
                f" {', '.join(sorted(allowed)) or 'none'}."
            )
        if name in _TILING:
            if not isinstance(value, bool):
                raise InvalidRequestError(f"The option {name!r} must be true or false.")
        elif name == "size":
            keys = _own_size(processor).keys()
            if not isinstance(value, Mapping) or value.keys() != keys or not all(map(_is_count, value.values())):
                raise InvalidRequestError(f"The option 'size' must give a positive integer for {' and '.join(keys)}.")
        elif not _is_count(value):
            raise InvalidRequestError(f"The option {name!r} must be a positive integer.")
    check_options(processor, options)
    least_pixels = max(options.get("min_pixels", 0), options.get("size", {}).get("shortest_edge", 0))
    limit = max(_MAX_UPSCALED_PIXELS, _own_size(processor).get("shortest_edge", 0))
    if least_pixels > limit:
        raise InvalidRequestError(f"'min_pixels' and the 'shortest_edge' of 'size' may be at most {limit:,}.")


def _known_options(processor: Any) -> set[str]:
    valid_kwargs = getattr(processor.image_processor, "valid_kwargs", None)
    return set(getattr(valid_kwargs, "__annotations__", ())) - _RESERVED


def _is_budget(processor: Any, name: str) -> bool:
    if name == "size":  # A height and a width would be those of a tile.
        return "longest_edge" in _own_size(processor)
    has_own_limit = name.endswith("_pixels") or getattr(processor.image_processor, name, None) is not None
    return bool(_BUDGET.fullmatch(name) and has_own_limit and _limit(processor, name))


def _own_size(processor: Any) -> dict[str, int]:
    size = getattr(processor.image_processor, "size", None)
    if is_dataclass(size):
        size = vars(size)
    if not isinstance(size, Mapping):
        return {}
    return {key: value for key, value in size.items() if value is not None}


def _limit(processor: Any, name: str) -> float:
    """Returns twice the processor's own value of an option, or else of its size. It is 0 if it has neither."""
    own = _numbers(getattr(processor.image_processor, name, None))
    if not own:
        own = _numbers(getattr(processor.image_processor, "size", None))
    return 2 * max(own, default=0)


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _numbers(value: Any) -> list[float]:
    """Returns all numbers in a value, at any depth."""
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return [value]
    return []
