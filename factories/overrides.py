"""Applies `model_kwargs` to a transformers config.

Verification cannot notice an override that is lost, so each one is checked here.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any

from autodeploy.config.sources import merged
from autodeploy.errors import OptionError, suggestion

_OLDER_ROPE_KEYS = ("rope_scaling", "rope_theta", "partial_rotary_factor")
_NUM_LAYERS_KEYS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
# These fields may have as many entries as there are layers, but only by chance.
_NOT_PER_LAYER = re.compile(
    r"architectures|.*(token|_id$).*|rope_(parameters|scaling)|(quantization|compression)_config"
)


def sets_num_layers(overrides: Mapping[str, Any]) -> bool:
    """Returns whether `model_kwargs` set the number of layers of the model, or of a part of it."""
    nested = [value for value in overrides.values() if isinstance(value, Mapping)]
    return any(key in overrides for key in _NUM_LAYERS_KEYS) or any(map(sets_num_layers, nested))


def apply_overrides(config: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> Any:
    """Builds a new config from the saved fields and the overrides, so that derived fields follow the overrides.

    Args:
        config: The checkpoint's config, as transformers loaded it.
        saved: The content of its config.json.
        overrides: The user's `model_kwargs`.

    Raises:
        OptionError: An override is unknown, makes the config invalid or does not take effect.
    """
    saved, overrides = _prepare(config, saved, overrides, "")
    result = _build_config(config, merged(saved, overrides))
    _check_effect(result, overrides, "")
    return result


def _prepare(
    config: Any, saved: dict[str, Any], overrides: Mapping[str, Any], prefix: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the saved fields and the overrides of one config and of those nested in it, ready to be merged."""
    overrides = {config.attribute_map.get(key, key): value for key, value in overrides.items()}
    saved = _without(saved, *[alias for alias, key in config.attribute_map.items() if key in overrides])
    if overrides.keys() & {"rope_parameters", *_OLDER_ROPE_KEYS} and getattr(config, "rope_parameters", None):
        saved = _without(saved, *_OLDER_ROPE_KEYS) | {"rope_parameters": config.rope_parameters}
        overrides = _without(overrides, *_OLDER_ROPE_KEYS) | {"rope_parameters": _rope_overrides(config, overrides)}
    for key, value in overrides.items():
        if key not in saved and not hasattr(config, key):
            raise OptionError(f"model_kwargs has {prefix + key!r}, which this config lacks.{_advice(config, key)}")
        nested = vars(config).get(key)
        if isinstance(value, Mapping) and _is_config(nested):
            nested_saved = saved.get(key) or nested.to_dict()  # Older files have these fields at the top.
            saved[key], overrides[key] = _prepare(nested, nested_saved, value, f"{prefix}{key}.")
    return _fit_layer_lists(config, saved, overrides), overrides


def _is_config(value: Any) -> bool:
    return hasattr(value, "attribute_map")


def _advice(config: Any, key: str) -> str:
    """Suggests the nested config that has this field, or else a field with a similar name."""
    if hasattr(getattr(config, "text_config", None), key):
        return " Did you mean to give it inside 'text_config'?"
    return suggestion(key, config.to_dict())


def _build_config(like: Any, fields: dict[str, Any]) -> Any:
    try:
        return type(like).from_dict(copy.deepcopy(fields) | {"name_or_path": like.name_or_path})
    except Exception as error:
        raise OptionError(f"model_kwargs give a config that is not valid: {' '.join(str(error).split())}") from error


def _fit_layer_lists(config: Any, saved: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Returns the saved fields, changed so that those with an entry for each layer follow the overrides."""
    key = _num_layers_key(config)
    if key is None:
        return saved
    old_count = getattr(config, key)
    new_count = overrides.get(key, old_count)
    if type(new_count) is not int or new_count < 1:
        raise OptionError(f"model_kwargs must give {key} as a positive integer.")
    names = [name for name in _per_layer_fields(config, saved, old_count) if name not in overrides]
    other_overrides = _without(overrides, key)
    fitted = dict(saved)
    for name in names:
        others = _without(saved, name)
        if _derived(config, others, name) == saved[name]:  # Then the overrides may change what it is derived from.
            if new_count > old_count:
                del fitted[name]
                continue
            fitted[name] = _derived(config, merged(others, other_overrides), name) or saved[name]
        fitted[name] = _cut(fitted[name], old_count, new_count)
    if isinstance(saved.get("per_layer_config"), Mapping):  # Its keys are the indices of layers.
        layers = saved["per_layer_config"]
        fitted["per_layer_config"] = {index: layers[index] for index in layers if int(index) < new_count}
    return fitted


def _num_layers_key(config: Any) -> str | None:
    for key in _NUM_LAYERS_KEYS:
        if type(getattr(config, key, None)) is int:
            return config.attribute_map.get(key, key)
    return None


def _per_layer_fields(config: Any, saved: dict[str, Any], num_layers: int) -> list[str]:
    """Returns the names of the saved fields that have an entry for each layer, or that hold such fields."""
    names = []
    for name, value in saved.items():
        if _NOT_PER_LAYER.fullmatch(name) or _is_config(vars(config).get(name)):
            continue
        default = getattr(type(config), name, None)
        if isinstance(default, list | tuple) and len(default) != getattr(type(config), "num_hidden_layers", None):
            continue  # A pair of limits, for example.
        is_pattern = isinstance(value, str) and name.endswith("pattern")  # It has a letter for each layer.
        is_per_layer = (is_pattern or isinstance(value, list | tuple)) and len(value) == num_layers
        if is_per_layer or (isinstance(value, Mapping) and not sets_num_layers(value)):
            names.append(name)
    return names


def _cut(value: Any, old_count: int, new_count: int) -> Any:
    """Cuts a sequence with an entry for each layer, or all such lists in a dict."""
    if not isinstance(value, Mapping):
        return value[:new_count]
    result = dict(value)
    for name, inner in value.items():
        if isinstance(inner, Mapping) or (isinstance(inner, list) and len(inner) == old_count):
            result[name] = _cut(inner, old_count, new_count)
    return result


def _derived(like: Any, fields: dict[str, Any], name: str) -> Any:
    """Returns the value that a config with these fields gives to the field `name`, or None if it is not valid."""
    try:
        return vars(_build_config(like, fields)).get(name)
    except OptionError:
        return None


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


def _check_effect(config: Any, overrides: Mapping[str, Any], prefix: str) -> None:
    for key, wanted in overrides.items():
        actual = getattr(config, key, wanted)
        if isinstance(wanted, Mapping) and _is_config(actual):
            _check_effect(actual, wanted, f"{prefix}{key}.")
        elif not _took_effect(actual, wanted):
            raise OptionError(f"model_kwargs sets {prefix}{key}, but the config's other fields make it {actual!r}.")


def _took_effect(actual: Any, wanted: Any) -> bool:
    if wanted is None:
        return True
    if isinstance(wanted, Mapping):
        if hasattr(actual, "to_dict"):
            actual = actual.to_dict()
        fields = actual or {}
        return all(_took_effect(fields.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list | tuple):
        return list(actual or ()) == list(wanted)
    return actual == wanted
