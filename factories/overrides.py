"""Applies `model_kwargs` to a transformers config.

Verification cannot notice an override that is lost, so each one is checked here.
"""

import copy
from collections.abc import Mapping
from typing import Any

from autodeploy.config.sources import merged
from autodeploy.errors import OptionError, suggestion

_OLDER_ROPE_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor")


def apply_overrides(config: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Builds a new config from the saved fields and the overrides, so that derived fields follow the overrides.

    Args:
        config: The checkpoint's config, as transformers loaded it.
        saved: The content of its config.json.
        overrides: The user's `model_kwargs`.

    Raises:
        OptionError: An override is unknown, makes the config invalid or does not take effect.
    """
    overrides = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
    if overrides.keys() & {"rope_parameters", *_OLDER_ROPE_KEYS} and getattr(config, "rope_parameters", None):
        saved = _without(saved, *_OLDER_ROPE_KEYS) | {"rope_parameters": config.rope_parameters}
        overrides = _without(overrides, *_OLDER_ROPE_KEYS) | {"rope_parameters": _rope_overrides(config, overrides)}
    for key in overrides:
        if key not in saved and not hasattr(config, key):
            raise OptionError(f"model_kwargs has {key!r}, which this config lacks.{suggestion(key, config.to_dict())}")
    if saved.get("layer_types") and "layer_types" not in overrides:
        saved = _adjust_layer_types(config, saved, overrides.get("num_hidden_layers"))

    result = _build_config(config, merged(saved, overrides))
    for key, wanted in overrides.items():
        actual = getattr(result, key, wanted)
        if not _took_effect(actual, wanted):
            raise OptionError(f"model_kwargs sets {key}, but the config's other fields make it {actual!r}.")
    return result


def _build_config(like: Any, fields: dict[str, Any]) -> Any:
    try:
        return type(like).from_dict(copy.deepcopy(fields) | {"name_or_path": like.name_or_path})
    except Exception as error:
        raise OptionError(f"model_kwargs give a config that is not valid: {' '.join(str(error).split())}") from error


def _adjust_layer_types(config: Any, saved: dict[str, Any], num_layers: Any) -> dict[str, Any]:
    """Returns the saved fields, changed so that `layer_types` follows the overrides."""
    other_fields = _without(saved, "layer_types")
    if getattr(_build_config(config, other_fields), "layer_types", None) == config.layer_types:
        return other_fields  # The types were derived from other fields, and will be derived again.
    if isinstance(num_layers, int):
        return saved | {"layer_types": saved["layer_types"][:num_layers]}
    return saved


def _without(fields: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}


def _rope_overrides(config: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the overrides for RoPE, under any of their names, as fields of `rope_parameters`."""
    rope = {key: overrides[key] for key in _OLDER_ROPE_KEYS[1:] if key in overrides}
    for key in overrides.keys() & {"rope_scaling", "rope_parameters"}:
        if not isinstance(overrides[key], Mapping | None):
            raise OptionError(f"model_kwargs must give {key} as a dict.")
        if overrides[key] is None:
            rope["rope_type"] = "default"
        else:
            rope |= overrides[key]
    layer_types = [key for key, value in config.rope_parameters.items() if isinstance(value, Mapping)]
    if layer_types and rope.keys() - set(layer_types):
        raise OptionError(f"In model_kwargs, give this model's rope_parameters for each of: {', '.join(layer_types)}.")
    return {"rope_type" if key == "type" else key: value for key, value in rope.items()}


def _took_effect(actual: Any, wanted: Any) -> bool:
    if wanted is None:
        return True
    if isinstance(wanted, Mapping):
        if hasattr(actual, "to_dict"):  # A nested config.
            actual = actual.to_dict()
        fields = actual or {}
        return all(_took_effect(fields.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list | tuple):
        return list(actual or ()) == list(wanted)
    return actual == wanted
