"""Applies `model_kwargs` to a transformers config. Verification cannot notice one that is lost, so none may be."""

import copy
from collections.abc import Mapping
from typing import Any

from autodeploy.config.sources import merged
from autodeploy.errors import OptionError, suggestion

_OLDER_ROPE_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor")


def overridden(config: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Builds the config anew from the saved fields, so that what it derives from them follows the overrides."""
    overrides = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
    if overrides.keys() & {"rope_parameters", *_OLDER_ROPE_KEYS} and getattr(config, "rope_parameters", None):
        saved = _without(saved, *_OLDER_ROPE_KEYS) | {"rope_parameters": config.rope_parameters}
        overrides = _without(overrides, *_OLDER_ROPE_KEYS) | {"rope_parameters": _rope_overrides(config, overrides)}
    for key in overrides:
        if key not in saved and not hasattr(config, key):
            raise OptionError(f"model_kwargs has {key!r}, which this config lacks.{suggestion(key, config.to_dict())}")

    def build(fields: dict[str, Any]) -> Any:
        try:
            return type(config).from_dict(copy.deepcopy(fields) | {"name_or_path": config.name_or_path})
        except Exception as error:
            raise OptionError(
                f"model_kwargs give a config that is not valid: {' '.join(str(error).split())}"
            ) from error

    if saved.get("layer_types") and "layer_types" not in overrides:
        if getattr(build(_without(saved, "layer_types")), "layer_types", None) == config.layer_types:
            saved = _without(saved, "layer_types")  # They were derived from other fields, and are derived again.
        elif isinstance(depth := overrides.get("num_hidden_layers"), int):
            saved = saved | {"layer_types": saved["layer_types"][:depth]}
    result = build(merged(saved, overrides))
    for key, value in overrides.items():
        if not _holds(getattr(result, key, value), value):
            raise OptionError(
                f"model_kwargs sets {key}, but the config's other fields make it {getattr(result, key)!r}."
            )
    return result


def _without(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def _rope_overrides(config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Every spelling of them, as fields of `rope_parameters`."""
    rope = {key: overrides[key] for key in _OLDER_ROPE_KEYS[1:] if key in overrides}
    for key in overrides.keys() & {"rope_scaling", "rope_parameters"}:
        if not isinstance(overrides[key], Mapping | None):
            raise OptionError(f"model_kwargs must give {key} as a dict.")
        rope |= {"rope_type": "default"} if overrides[key] is None else overrides[key]
    kinds = [key for key, value in config.rope_parameters.items() if isinstance(value, Mapping)]
    if kinds and rope.keys() - set(kinds):
        raise OptionError(f"In model_kwargs, give this model's rope_parameters for each of: {', '.join(kinds)}.")
    return {"rope_type" if key == "type" else key: value for key, value in rope.items()}


def _holds(actual: Any, wanted: Any) -> bool:
    if isinstance(wanted, Mapping):
        fields = actual.to_dict() if hasattr(actual, "to_dict") else actual or {}
        return all(_holds(fields.get(key), value) for key, value in wanted.items())
    return wanted is None or (
        list(actual or ()) == list(wanted) if isinstance(wanted, list | tuple) else actual == wanted
    )
