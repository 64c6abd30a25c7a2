"""Refuses a model that cannot run here, and names its kind. Nothing here needs the weights."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from autodeploy.errors import CheckpointError
from autodeploy.store import gguf_files, hub

_WHAT_RUNS = "Use a decoder-only language model, a vision-language model, or a text embedder or classifier."
_OTHER_FORMAT = "Use a checkpoint in transformers' format, with config.json and safetensors weights."
# By a pattern for a file that gives the format away. The first match wins.
_FORMATS = {
    "model_index.json": f"is a diffusion pipeline, which is not supported. {_WHAT_RUNS}",
    "*diffusion_pytorch_model*": f"is a diffusion model, which is not supported. {_WHAT_RUNS}",
    "adapter_config.json": "is an adapter. Load its base model with enable_lora=True, and name it in lora_request.",
    "*.onnx": f"holds an ONNX model, which is not supported. {_OTHER_FORMAT}",
    "*openvino_model*": f"holds an OpenVINO model, which is not supported. {_OTHER_FORMAT}",
    "*.engine": f"holds a TensorRT engine, which is not supported. {_OTHER_FORMAT}",
    "consolidated*": f"holds Mistral's or Meta's consolidated weights, which are not supported. {_OTHER_FORMAT}",
    "tf_model.h5*": f"holds TensorFlow weights, which are not supported. {_OTHER_FORMAT}",
    "flax_model*": f"holds Flax weights, which are not supported. {_OTHER_FORMAT}",
}
# By a pattern for the tasks that transformers lists a model type under.
_MEDIA = {
    "AUDIO|SPEECH|CTC|RNNT|SPECTROGRAM|WAVEFORM": "speech or audio",
    "IMAGE|VIDEO|VISUAL|SEGMENTATION|DETECTION|ESTIMATION|BACKBONE|MASK_GENERATION|KEYPOINT|RECOGNITION": "vision",
    "TIME_SERIES": "time series",
}
_POOLED_CLASSES = ("AutoModel", "AutoModelForSequenceClassification", "AutoModelForTokenClassification")
# The end of the name of a class whose head does not predict the next token.
_OTHER_HEAD = re.compile(
    r"For(\w*Classification|QuestionAnswering\w*|MultipleChoice|\w*Reward\w*|Regression|Retrieval|Decision)$"
)


def read_config(name: str, folder: Path) -> dict[str, Any]:
    """Reads the config.json of the checkpoint `name` in `folder`.

    Raises:
        CheckpointError: It is missing or damaged, or the checkpoint is of another library than transformers.
    """
    path = folder / "config.json"
    if not path.exists():
        check_format(name, folder)
    config = hub.read_json(path)
    if "_diffusers_version" in config:
        raise _unsupported(name, "a diffusion model")
    if "pretrained_cfg" in config:  # Without timm, transformers cannot even read this config.
        raise _unsupported(name, "a vision model of timm")
    return config


def check_format(name: str, folder: Path) -> None:
    """Raises `CheckpointError` if a checkpoint that lacks its config or its weights is in some other known format."""
    files = hub.list_files(name, folder)
    if any(fnmatch(file, "model*.safetensors*") or fnmatch(file, "pytorch_model*") for file in files):
        return  # It has our format too, and is only incomplete.
    choices = gguf_files.model_files(files)
    if choices:
        raise CheckpointError(
            f"{name!r} holds GGUF files: {', '.join(choices)}. Name one, as in '{name}:{choices[0]}'."
        )
    for pattern, reason in _FORMATS.items():
        if any(fnmatch(file, pattern) for file in files):
            raise CheckpointError(f"{name!r} {reason}")


def check_config(name: str, config: Any, auto_class: str) -> None:
    """Raises `CheckpointError` if a config describes a kind of model that cannot run here.

    transformers would build some of these as a causal model all the same, and leave out their encoder or their head.

    Args:
        name: The model's name, for the message.
        config: Its transformers config.
        auto_class: The transformers class that would build it.
    """
    if auto_class not in (*_POOLED_CLASSES, "AutoModelForCausalLM", "AutoModelForImageTextToText"):
        return  # A user's factory has chosen a class that it knows how to run.
    embeds = auto_class in _POOLED_CLASSES
    architecture = (getattr(config, "architectures", None) or [config.model_type])[0]
    kind = _kind_that_never_runs(config, architecture, embeds)
    if not kind and not embeds:
        kind = _kind_that_cannot_generate(config, architecture)
    if kind:
        raise _unsupported(name, f"{kind} ({architecture})")


def _unsupported(name: str, kind: str) -> CheckpointError:
    return CheckpointError(f"{name!r} is {kind}, which is not supported. {_WHAT_RUNS}")


def _kind_that_never_runs(config: Any, architecture: str, embeds: bool) -> str | None:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    if config.is_encoder_decoder:
        medium = _medium(config)
        if medium:
            return f"an encoder-decoder model for {medium}"
        return "an encoder-decoder model"
    if re.search(r"For\w*Diffusion", architecture):
        return "a diffusion model"
    classes = _generating_classes(config)
    if _has_own_code(config) or architecture in classes or type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    if classes and not architecture.endswith("ForConditionalGeneration"):  # That would have more than the decoder.
        return None
    if embeds and hasattr(config, "text_config"):
        return None
    medium = _medium(config)
    if medium:
        return f"a {medium} model"
    return None


def _kind_that_cannot_generate(config: Any, architecture: str) -> str | None:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    head = _OTHER_HEAD.search(architecture)
    if head:
        task = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", head[1]).lower()
        return f"a model with a head for {task}"
    classes = _generating_classes(config)
    if architecture in classes or _has_own_code(config):
        return None
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return "an encoder-only model under a model_factory that generates"
    if not classes:
        return "a model with no causal language modeling head"
    return None


def _has_own_code(config: Any) -> bool:
    """Returns whether the checkpoint names a class of its own that generates."""
    auto_map = getattr(config, "auto_map", None) or {}
    return "AutoModelForCausalLM" in auto_map or "AutoModelForImageTextToText" in auto_map


def _generating_classes(config: Any) -> list[str]:
    """Returns the names of the classes with which transformers generates text from this type of config."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    return [mapping[type(config)].__name__ for mapping in mappings if type(config) in mapping]


def _medium(config: Any) -> str | None:
    """Returns what the model works on besides text, if anything."""
    from transformers.models.auto import feature_extraction_auto, modeling_auto

    tables = {name: table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")}
    tasks = [name for name, table in tables.items() if name.startswith("MODEL_FOR") and config.model_type in table]
    if config.model_type in feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES:  # Only audio has those.
        tasks.append("AUDIO")
    for pattern, medium in _MEDIA.items():
        if any(re.search(pattern, task) for task in tasks):
            return medium
    return None
