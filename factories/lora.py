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
from autodeploy.factories import hub
from autodeploy.ops.lora import Adapter, LoraTarget, LoraWeights

CONFIG = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# The key of a tensor. The two groups are its module and its role in that module.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_A|lora_B|lora_magnitude_vector|base_layer(?:\.bias)?)(?:\.default)?(?:\.weight)?"
)
_SUPPORTED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
# These describe the adapter or its training, or say where it applies, which its tensors show as well.
_WITHOUT_EFFECT = """
    auto_mapping base_model_name_or_path ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode
    layers_pattern layers_to_transform lora_dropout megatron_core peft_version qalora_group_size revision
    runtime_config target_modules task_type
""".split()  # noqa: SIM905
# PEFT's other ways to initialize an adapter change the base model's weights too.
_NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def read_adapter(
    folder: Path,
    names: Mapping[str, str],
    adaptable: Mapping[str, LoraTarget],
    read_base: Callable[[str], Tensor],
    quantized: Collection[str],
) -> Adapter:
    """Reads an adapter, and checks it against the base model.

    Args:
        folder: The folder that PEFT's `save_pretrained` wrote.
        names: For each name in the base model's state dict, its canonical name: the first that is tied to it. The
            other arguments use canonical names.
        adaptable: The weights that take adapters.
        read_base: Reads a weight of the base model, in floats.
        quantized: The weights that the base model stores quantized.

    Raises:
        CheckpointError: The adapter is damaged, is for another model or uses an unsupported feature.
    """
    config = _read_config(folder)
    changes = dict[str, LoraWeights]()
    num_uses = Counter(names.values())
    for module, tensors in _read_tensors(folder).items():
        name = names.get(f"{module}.weight")
        if name is None:
            if module == "pooler.dense":  # BERT's. It plays no part in an embedding.
                continue
            raise _unsupported(folder, f"the model has no layer {module}. It is probably for another model")
        target = adaptable.get(name)
        if target is None or num_uses[name] > 1 + target.also_embeds:
            raise _unsupported(folder, f"{module} does not run as a plain linear layer of the text model")

        for role, base_name in (("base_layer", name), ("base_layer.bias", names.get(f"{module}.bias"))):
            if role not in tensors:
                continue
            saved = tensors.pop(role)
            if not base_name or not _is_copy(saved, read_base(base_name), base_name in quantized):
                raise _unsupported(folder, f"it replaces the weights of {module}")
        if tensors:
            changes[name] = _lora_weights(folder, config, module, tensors, target, partial(read_base, name))
    if not changes:
        raise _unsupported(folder, "it changes no layer")
    return Adapter(_digest(changes), changes)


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
            raise _unsupported(
                folder, f"{name}={value!r} is not supported. PEFT's merge_and_unload makes a model of it"
            )
    return config


def _read_tensors(folder: Path) -> dict[str, dict[str, Tensor]]:
    """Reads the adapter's tensors in float32, by module and then by role."""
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
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if not match:
            raise _unsupported(
                folder, f"{key} is no factor of a linear layer. PEFT's merge_and_unload makes a model of it"
            )
        if not tensor.isfinite().all():
            raise _unsupported(folder, f"{key} holds values that are not finite")
        module, role = match.groups()
        modules[module][role] = tensor
    return modules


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
