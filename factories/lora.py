"""Reads a LoRA adapter as PEFT saves it. Whatever it cannot apply exactly is refused."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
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
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.+?)\.(lora_A|lora_B|lora_magnitude_vector|base_layer(?:\.bias)?)(?:\.default)?(?:\.weight)?"
)
_OBEYED = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"}
# These describe the adapter or its training, or say where it applies, which its tensors show as well.
_WITHOUT_EFFECT = {
    *("auto_mapping", "base_model_name_or_path", "revision", "task_type", "inference_mode", "peft_version"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
# PEFT's other ways to start an adapter change the base model's weights too.
_NEUTRAL = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def read_adapter(
    folder: Path,
    names: Mapping[str, str],
    adaptable: Mapping[str, LoraTarget],
    read_base: Callable[[str], Tensor],
    quantized: Collection[str],
) -> Adapter:
    """`names` takes each name of the state dict to the first that is tied to it, by which the others go."""
    config = _read_config(folder)
    changes = dict[str, LoraWeights]()
    uses = Counter(names.values())
    for module, tensors in _read_tensors(folder).items():
        if (name := names.get(f"{module}.weight")) is None:
            if module == "pooler.dense":  # BERT's. It plays no part in an embedding.
                continue
            raise _refusal(folder, f"the model has no layer {module}. It is probably for another model")
        if not (matrix := adaptable.get(name)) or uses[name] > 1 + matrix.also_embeds:
            raise _refusal(folder, f"{module} does not run as a plain linear layer of the text model")

        def base(name: str = name, matrix: LoraTarget = matrix) -> Tensor:
            return read_base(name).float().T if matrix.transposed else read_base(name).float()

        for role, own in (("base_layer", name), ("base_layer.bias", names.get(f"{module}.bias"))):
            if role in tensors and not (own and _is_copy(tensors.pop(role), read_base(own), own in quantized)):
                raise _refusal(folder, f"it replaces the weights of {module}")
        if tensors:
            changes[name] = _change(folder, config, module, tensors, matrix, base)
    if not changes:
        raise _refusal(folder, "it changes no layer")
    digest = hashlib.sha256()
    for name, change in sorted(changes.items()):
        for part in (name.encode(), *(x.contiguous().numpy() for x in vars(change).values() if x is not None)):
            digest.update(part)
    return Adapter(digest.digest(), changes)


def _is_copy(saved: Tensor, original: Tensor, is_quantized: bool) -> bool:
    """PEFT saves an output head whole beside its factors, perhaps in 16 bits. Ours may be no closer than 4 bits."""
    if saved.shape != original.shape:
        return False
    if is_quantized:
        return bool((saved - original).norm() <= saved.norm() / 8)
    return saved.allclose(original.float(), rtol=2**-8, atol=1e-7)


def _refusal(folder: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"The adapter in {str(folder)!r} cannot be applied, because {reason}.")


def _read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        raise _refusal(folder, f"it has no {CONFIG}. Name the folder that PEFT's save_pretrained wrote")
    config = hub.read_json(folder / CONFIG)
    if str(kind := config.get("peft_type")).upper() != "LORA":
        raise _refusal(folder, f"its peft_type is {kind!r}, and only LORA is supported")
    for name, value in config.items():
        if value and name not in _OBEYED | _WITHOUT_EFFECT and value not in _NEUTRAL.get(name, ()):
            raise _refusal(folder, f"{name}={value!r} is not supported. PEFT's merge_and_unload makes a model of it")
    return config


def _read_tensors(folder: Path) -> dict[str, dict[str, Tensor]]:
    """By module and role."""
    if not (path := next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)):
        raise _refusal(folder, f"it has no {WEIGHT_FILES[0]}")
    try:
        stored = (
            load(path.read_bytes()) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        tensors = {str(key): tensor.detach().float() for key, tensor in stored.items()}
    except Exception as error:  # The unpickler raises many types.
        raise hub.damaged(path, error) from None
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := _KEY.fullmatch(key)):
            raise _refusal(folder, f"{key} is no factor of a linear layer. PEFT's merge_and_unload makes a model of it")
        if not tensor.isfinite().all():
            raise _refusal(folder, f"{key} holds values that are not finite")
        modules[match[1]][match[2]] = tensor
    return modules


def _change(
    folder: Path,
    config: dict[str, Any],
    module: str,
    tensors: dict[str, Tensor],
    matrix: LoraTarget,
    base: Callable[[], Tensor],
) -> LoraWeights:
    def setting(name: str, patterns: str) -> Any:
        own = (value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
        return next(own, config.get(name, 8))

    try:
        rank = setting("r", "rank_pattern")
        alpha = setting("lora_alpha", "alpha_pattern")
        scale = float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
    except (re.error, TypeError, AttributeError, ZeroDivisionError) as error:
        raise hub.damaged(folder / CONFIG, error) from None
    wanted = {"lora_A": [rank, matrix.inputs], "lora_B": [matrix.outputs, rank]}
    wanted |= {"lora_magnitude_vector": [matrix.outputs]} if config.get("use_dora") else {}
    if (found := {role: list(tensor.shape) for role, tensor in tensors.items()}) != wanted:
        raise _refusal(folder, f"{module} has {found}, where its config and this model need {wanted}")
    change = LoraWeights(tensors["lora_A"], tensors["lora_B"] * scale)
    if config.get("use_dora"):
        change.gains = tensors["lora_magnitude_vector"] / change.merged(base()).norm(dim=1)
    if not all(x.isfinite().all() for x in vars(change).values() if x is not None):
        raise _refusal(folder, f"the scale of {module} is not finite")
    return change
