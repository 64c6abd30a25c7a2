"""Writes a deployment as an artifact."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from autodeploy.core.report import Report
from autodeploy.errors import AutoDeployError, CheckpointError, OptionError, describe
from autodeploy.factories.artifact import FACTORIES, write_settings
from autodeploy.factories.weight_source import WeightSource
from autodeploy.inputs.processor import ADInputProcessor
from autodeploy.loader.compile_cache import manifest_of
from autodeploy.store.folder import check_replaceable, writing
from autodeploy.store.weights import write_weights

_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


@torch.no_grad()
def save(path: Path, source: WeightSource, report: Report, inputs: Any) -> None:
    """`inputs` is the deployment's input processor."""
    factory = source.factory
    blueprint = source.blueprint
    check_replaceable(path)
    source.check_unchanged()
    if type(inputs) is not ADInputProcessor:
        raise OptionError("An artifact holds no code, so it cannot hold the input processor of this model's factory.")
    kind, config = _standard_config(source)
    if not config and (not blueprint.graph or report.takes_images):
        need = "its vision tower" if blueprint.graph else "transformers mode"
        raise OptionError(f"An artifact holds no code, and {need} needs the code of {report.model!r}. Start from that.")
    if blueprint.graph and blueprint.graph.rounding and source.rounding:  # The weights are saved as they are served.
        blueprint = replace(blueprint, dtype=source.rounding, graph=replace(blueprint.graph, rounding=None))
    try:
        with writing(path, manifest_of(source, report)) as draft:
            if config:
                config.save_pretrained(draft)
            _write_inputs(draft, inputs, Path(factory.model))
            write_settings(draft, kind, factory)
            replace(blueprint, has_vision=blueprint.has_vision and bool(config)).write(draft)
            write_weights(draft, ((name, source.read(name)) for name in dict.fromkeys(blueprint.names.values())))
            source.check_unchanged()
    except (OSError, SafetensorError) as error:
        if isinstance(error, AutoDeployError):
            raise
        raise CheckpointError(
            f"Cannot write the artifact {str(path)!r} ({describe(error)}). Name a new folder on a disk with room."
        ) from None
    finally:
        source.release()


def _standard_config(source: WeightSource) -> tuple[str | None, Any]:
    """The factory's kind and the config, if transformers can build the module from that alone."""
    factory: Any = source.factory
    kind = getattr(factory, "auto_class", None)
    if type(factory).__module__.partition(".")[0] != "autodeploy" or kind not in FACTORIES or not factory.has_config:
        return None, None
    if type(source.model.module).__module__.partition(".")[0] != "transformers":
        return None, None
    config = copy.deepcopy(factory.config)
    for name in ("quantization_config", "auto_map"):
        vars(config).pop(name, None)
    return kind, config


def _write_inputs(folder: Path, inputs: ADInputProcessor, origin: Path) -> None:
    if inputs.tokenizer is None:
        return
    if type(inputs.tokenizer).__module__.partition(".")[0] != "transformers":
        raise OptionError(
            f"An artifact holds no code, so it cannot hold a {type(inputs.tokenizer).__name__}. Build it with"
            " skip_tokenizer_init=True, and name a tokenizer when you start from it."
        )
    inputs.tokenizer.save_pretrained(folder, save_jinja_files=False)
    if inputs.processor is not None:
        for name in _PROCESSOR_FILES:
            if (origin / name).exists():
                shutil.copyfile(origin / name, folder / name)
        templates = inputs.processor.chat_template
        if template := templates.get("default") if isinstance(templates, dict) else templates:
            (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
