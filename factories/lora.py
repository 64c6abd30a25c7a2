"""Reads a LoRA adapter as PEFT saves it. An adapter that cannot be applied exactly is rejected."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor

from autodeploy.errors import CheckpointError
from autodeploy.factories.adapter_keys import AdapterKeys
from autodeploy.ops.lora import Adapter, LoraTarget, LoraWeights
from autodeploy.store import hub

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The key of one of LoRA's own tensors. The groups are its module, its role there, and whether it is that role's bias.
_FACTOR = re.compile(r"(.+?)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
# What PEFT's wrappers add to the name of a weight of the base model.
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_MERGE = "PEFT's merge_and_unload makes a model of it"
_SUPPORTED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
# These describe the adapter or its training, or say where it applies, which its tensors show as well.
_WITHOUT_EFFECT = """
    auto_mapping base_model_name_or_path bias ensure_weight_tying eva_config exclude_modules fan_in_fan_out
    inference_mode layers_pattern layers_to_transform lora_bias lora_dropout megatron_core modules_to_save peft_version
    qalora_group_size revision runtime_config target_modules task_type
""".split()  # noqa: SIM905
# PEFT's other ways to initialize an adapter change the base model's weights too.
_NEUTRAL = {"init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def read_adapter(
    folder: Path,
    keys: AdapterKeys,
    adaptable: Mapping[str, LoraTarget],
    read_base: Callable[[str], Tensor],
    quantized: Collection[str],
) -> Adapter:
    """Reads an adapter, and checks it against the base model.

    Args:
        folder: The folder that PEFT's `save_pretrained` wrote.
        keys: The names of the base model's weights. The other arguments use the canonical ones.
        adaptable: The weights that take adapters.
        read_base: Reads a weight of the base model, in floats.
        quantized: The weights that the base model stores quantized.

    Raises:
        CheckpointError: The adapter is damaged, is for another model or uses an unsupported feature.
    """
    config = _read_config(folder)
    factors, base_weights = _read_tensors(folder)
    for key, saved in base_weights.items():
        _check_base_weight(folder, config, key, saved, keys, read_base, quantized)

    changes = dict[str, LoraWeights]()
    num_uses = Counter(keys.names.values())
    for module, tensors in factors.items():
        if "lora_B.bias" in tensors and tensors.pop("lora_B.bias").any():
            raise _unsupported(folder, f"it adds a bias to {module} (lora_bias). {_MERGE}")
        found = keys.find(f"{module}.weight")
        if found is None:
            if _is_zero(tensors) or keys.is_unused(f"{module}.weight"):
                continue
            raise _unsupported(folder, f"the model has no layer {module}. It is probably for another model")
        name = keys.names[found]
        read_weight = partial(read_base, name)
        target = adaptable.get(name)
        if target is None or num_uses[name] > 1 + target.also_embeds or "lora_embedding_A" in tensors:
            if _is_zero(tensors) and _keeps_magnitude(tensors, read_weight):
                continue
            raise _unsupported(folder, f"{module} does not run as a plain linear layer of the text model. {_MERGE}")
        if name in changes:
            raise _unsupported(folder, f"it changes {name} under two names")
        changes[name] = _lora_weights(folder, config, module, tensors, target, read_weight)
    if not changes:
        raise _unsupported(folder, "it changes no layer")
    return Adapter(_digest(changes), changes)


def num_bytes(adapter: Adapter) -> int:
    """Returns the memory that an adapter's tensors take."""
    return sum(tensor.nbytes for weights in adapter.changes.values() for tensor in _tensors_of(weights))


def _check_base_weight(
    folder: Path,
    config: dict[str, Any],
    key: str,
    saved: Tensor,
    keys: AdapterKeys,
    read_base: Callable[[str], Tensor],
    quantized: Collection[str],
) -> None:
    """Checks that a weight which the adapter holds whole is the base model's own, or is of a part that does not run."""
    plain_key = _WRAPPER.sub("", key)
    found = keys.find(plain_key)
    if found is None:
        if keys.is_unused(plain_key):
            return
        raise _unsupported(folder, f"it holds {key}, which the model does not have. {_MERGE}")
    name = keys.names[found]
    module, _, attribute = plain_key.rpartition(".")
    if attribute == "bias" and config.get("bias", "none") != "none":
        trained_by = "bias"
    elif config.get("modules_to_save") and ".base_layer." not in key:
        trained_by = "modules_to_save"
    elif _is_copy(saved, read_base(name), name in quantized):
        return
    else:
        raise _unsupported(folder, f"it replaces the weights of {module}. {_MERGE}")
    if not _is_exact_copy(saved, read_base(name)):  # Training may have moved it by less than a rounding would.
        raise _unsupported(folder, f"it replaces the weights of {module} ({trained_by}). {_MERGE}")


def _is_zero(tensors: Mapping[str, Tensor]) -> bool:
    """Returns whether a module's two factors multiply to zero, as they do if training never reached the module."""
    pair = [tensor for role, tensor in tensors.items() if role.endswith(("_A", "_B"))]
    return len(pair) == 2 and not all(tensor.any() for tensor in pair)


def _keeps_magnitude(tensors: Mapping[str, Tensor], read_base: Callable[[], Tensor]) -> bool:
    """Returns whether DoRA's magnitude, if a module has one, is still the norm of the base model's weight."""
    if "lora_magnitude_vector" not in tensors:
        return True
    norms = read_base().float().flatten(1).norm(dim=1)
    return _is_copy(tensors["lora_magnitude_vector"].flatten(), norms, is_quantized=False)


def _digest(changes: Mapping[str, LoraWeights]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(changes):
        digest.update(name.encode())
        for tensor in _tensors_of(changes[name]):
            digest.update(tensor.contiguous().numpy().data)
    return digest.digest()


def _tensors_of(weights: LoraWeights) -> list[Tensor]:
    return [tensor for tensor in vars(weights).values() if tensor is not None]


def _is_copy(saved: Tensor, original: Tensor, is_quantized: bool) -> bool:
    """Returns whether a tensor in the adapter is just a copy of the base model's.

    PEFT saves an output head whole beside its LoRA matrices, perhaps in 16 bits. Ours may be quantized to 4 bits.
    """
    if saved.shape != original.shape:
        return False
    if is_quantized:
        return bool((saved - original).norm() <= saved.norm() / 8)
    return saved.allclose(original.float(), rtol=2**-8, atol=1e-7)


def _is_exact_copy(saved: Tensor, original: Tensor) -> bool:
    """Returns whether a tensor in the adapter is the base model's, at most converted to 16 bits."""
    return any(saved.equal(original.to(dtype).float()) for dtype in (torch.float32, torch.bfloat16, torch.float16))


def _unsupported(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"The adapter in {str(folder)!r} cannot be applied, because {reason}.")


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise _unsupported(folder, f"it has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote")
    config = hub.read_json(folder / CONFIG)
    peft_type = config.get("peft_type")
    if str(peft_type).upper() != "LORA":
        raise _unsupported(folder, f"its peft_type is {peft_type!r}, and only LORA is supported")
    for name, value in config.items():
        if name in _SUPPORTED or name in _WITHOUT_EFFECT:
            continue
        if value and value not in _NEUTRAL.get(name, ()):
            raise _unsupported(folder, f"{name}={value!r} is not supported. {_MERGE}")
    return config


def _read_tensors(folder: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Reads the adapter's tensors in float32.

    Returns:
        LoRA's own tensors, by module and then by role; and the weights of the base model that it holds whole, by key.
    """
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if path is None:
        raise _unsupported(folder, f"it has no {WEIGHT_FILES[0]}")
    try:
        if path.suffix == ".safetensors":
            stored = load(path.read_bytes())
        else:
            stored = torch.load(path, "cpu", weights_only=True)
        tensors = {str(key): tensor.detach().float() for key, tensor in stored.items()}
    except Exception as error:  # The unpickler raises many types.
        raise hub.damaged(path, error) from None
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    base_weights = {}
    for stored_key, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise _unsupported(folder, f"{stored_key} holds values that are not finite")
        key = stored_key.removeprefix("base_model.model.")
        match = _FACTOR.fullmatch(key)
        if match:
            module, role, bias = match.groups(default="")
            factors[module][role + bias] = tensor
        else:
            base_weights[key] = tensor
    return factors, base_weights


def _module_setting(config: dict[str, Any], module: str, name: str, patterns_name: str) -> Any:
    """Returns a setting for one module: from the first pattern that matches it, or else the adapter's own."""
    for pattern, value in (config.get(patterns_name) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return config.get(name, 8)  # PEFT's default, for both the rank and alpha.


def _lora_weights(
    folder: Path,
    config: dict[str, Any],
    module: str,
    tensors: dict[str, Tensor],
    target: LoraTarget,
    read_base: Callable[[], Tensor],
) -> LoraWeights:
    """Checks the tensors of one module, and folds the adapter's scale into them."""
    try:
        rank = _module_setting(config, module, "r", "rank_pattern")
        alpha = _module_setting(config, module, "lora_alpha", "alpha_pattern")
        divisor = rank**0.5 if config.get("use_rslora") else rank
        scale = float(alpha / divisor)
    except (re.error, TypeError, AttributeError, ZeroDivisionError) as error:
        raise hub.damaged(folder / CONFIG, error) from None

    wanted = {"lora_A": [rank, target.inputs], "lora_B": [target.outputs, rank]}
    if config.get("use_dora"):
        wanted["lora_magnitude_vector"] = [target.outputs]
    found = {role: list(tensor.shape) for role, tensor in tensors.items()}
    if found != wanted:
        raise _unsupported(folder, f"{module} has {found}, where its config and this model need {wanted}")

    weights = LoraWeights(tensors["lora_A"], tensors["lora_B"] * scale)
    if config.get("use_dora"):
        base = read_base().float()
        if target.transposed:
            base = base.T
        weights.gains = tensors["lora_magnitude_vector"] / weights.merged(base).norm(dim=1)
    if not all(tensor.isfinite().all() for tensor in _tensors_of(weights)):
        raise _unsupported(folder, f"the scale of {module} is not finite")
    return weights
