"""Writes a loaded model as an artifact."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from safetensors import SafetensorError

from autodeploy.core.report import Report
from autodeploy.errors import AutoDeployError, CheckpointError, OptionError, describe
from autodeploy.factories.artifact import FACTORIES, write_settings
from autodeploy.factories.weight_source import WeightSource
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.loader.compile_cache import manifest_of
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.folder import check_replaceable, writing
from autodeploy.store.weights import write_weights
from autodeploy.utils.packages import top_package

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_UNSAVED_CONFIG_FIELDS = ("quantization_config", "auto_map")  # They describe the checkpoint's weights and code.


@torch.no_grad()
def save_artifact(path: Path, weights: WeightSource, input_processor: Any, takes_images: bool, report: Report) -> None:
    """Writes all that a later start needs into a folder.

    Args:
        path: A new folder, or an artifact to replace.
        weights: The loaded model's graph and weights.
        input_processor: The holder of its tokenizer and its image processor.
        takes_images: Whether the loaded model does.
        report: What the artifact's manifest records.

    Raises:
        OptionError: The model needs code that is not in transformers, and an artifact holds none.
        CheckpointError: The checkpoint has changed since it was loaded, or the folder cannot be written.
    """
    factory = weights.factory
    check_replaceable(path)
    weights.check_unchanged()
    if type(input_processor) is not ADInputProcessor:
        raise OptionError("An artifact holds no code, so it cannot hold the input processor of this model's factory.")
    auto_class, config = _standard_config(weights)
    has_graph = weights.exported.graph is not None
    if not config and (takes_images or not has_graph):
        needs_code = "its vision encoder" if has_graph else "transformers mode"
        raise OptionError(
            f"An artifact holds no code, and {needs_code} needs the code of {report.model!r}. Start from that."
        )
    exported = _as_saved(weights, has_config=bool(config))
    untied_names = dict.fromkeys(exported.names.values())
    try:
        with writing(path, manifest_of(weights, report)) as folder:
            if config:
                config.save_pretrained(folder)
            _write_tokenizer(folder, input_processor, Path(factory.model))
            write_settings(folder, auto_class, factory)
            exported.write(folder)
            write_weights(folder, ((name, weights.read(name)) for name in untied_names))
            weights.check_unchanged()
    except ValidationError as error:
        fault = error.errors()[0]
        field = ".".join(map(str, fault["loc"]))
        raise CheckpointError(
            f"An artifact cannot hold what the factory of {report.model!r} gives for {field}: {fault['msg']}."
        ) from None
    except Exception as error:
        if isinstance(error, AutoDeployError) or not _is_system_error(error):
            raise
        raise CheckpointError(
            f"Cannot write the artifact {str(path)!r} ({describe(error)}). Name a writable folder on a disk with room."
        ) from None
    finally:
        weights.release()


def _is_system_error(error: Exception) -> bool:
    """Returns whether the system has refused a write. safetensors and tokenizers raise no `OSError` for that."""
    return isinstance(error, OSError | SafetensorError) or "(os error " in str(error)


def _as_saved(weights: WeightSource, has_config: bool) -> ExportedModel:
    """Returns the exported model as the artifact describes it."""
    exported = weights.exported
    if exported.graph:  # Each weight is saved with its own.
        exported = replace(exported, graph=replace(exported.graph, input_scales={}))
    if exported.graph and exported.graph.rounding and weights.rounding:  # The weights are saved as they are served.
        exported = replace(exported, dtype=weights.rounding, graph=replace(exported.graph, rounding=None))
    return replace(exported, has_vision=exported.has_vision and has_config)


def _standard_config(weights: WeightSource) -> tuple[str | None, Any]:
    """Returns the factory's `auto_class` and the config, if transformers can build the module from those alone."""
    factory: Any = weights.factory
    auto_class = getattr(factory, "auto_class", None)
    if not factory.is_builtin or auto_class not in FACTORIES or not factory.has_config:
        return None, None
    if not _is_from_transformers(weights.model_source.model.module):
        return None, None
    config = copy.deepcopy(factory.config)
    for name in _UNSAVED_CONFIG_FIELDS:
        vars(config).pop(name, None)
    return auto_class, config


def _write_tokenizer(folder: Path, input_processor: ADInputProcessor, checkpoint: Path) -> None:
    """Writes the tokenizer, and the image processor's settings and chat template if there is one."""
    tokenizer = input_processor.tokenizer
    if tokenizer is None:
        return
    if not _is_from_transformers(tokenizer):
        raise OptionError(
            f"An artifact holds no code, so it cannot hold a {tokenizer.__class__.__name__}. Build it with"
            " skip_tokenizer_init=True, and name a tokenizer when you start from it."
        )
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    if input_processor.processor is None:
        return
    for name in _PROCESSOR_FILES:
        if (checkpoint / name).exists():
            shutil.copyfile(checkpoint / name, folder / name)
    template = input_processor.processor.chat_template
    if isinstance(template, dict):  # transformers would save these in a subfolder, and an artifact has none.
        settings_file = folder / _PROCESSOR_FILES[0]
        settings = json.loads(settings_file.read_bytes()) if settings_file.exists() else {}
        settings_file.write_text(json.dumps(settings | {"chat_template": template}))
    elif template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")


def _is_from_transformers(instance: object) -> bool:
    return top_package(instance.__class__.__module__) == "transformers"
