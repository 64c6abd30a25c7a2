"""The factory of a checkpoint's multi-token prediction (MTP) layer, which transformers' `MtpModel` defines."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from autodeploy.errors import CheckpointError, OptionError, describe
from autodeploy.factories.base import ModelFactory
from autodeploy.factories.causal_lm import AutoModelForCausalLMFactory
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.draft_head import DraftHeadFactory, HeadModule
from autodeploy.factories.formats import parse_quant_config
from autodeploy.factories.key_mapping import key_renamer
from autodeploy.factories.on_meta import parameters_on_meta
from autodeploy.factories.tensor_index import list_tensors
from autodeploy.graph.hidden_states import AFTER_NORM
from autodeploy.store import gguf_files, hub

_COUNT_FIELDS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")
_INDEX = "model.safetensors.index.json"
_OTHER_TYPE = "Use another decoding_type."


class MtpFactory(DraftHeadFactory):
    """The first MTP layer of a checkpoint, with the target's embeddings and LM head. It drafts at every depth.

    Args:
        target: The factory of the model that it drafts for.
        checkpoint: The factory of the checkpoint that holds the layer, which is usually `target`.
        skip_loading_weights: Whether the layer gets random weights.
    """

    target_layer_ids = (AFTER_NORM,)
    own_layer_id = AFTER_NORM

    def __init__(self, target: ModelFactory, checkpoint: ModelFactory, skip_loading_weights: bool) -> None:
        super().__init__(checkpoint.model, target, skip_loading_weights)
        is_plain = isinstance(checkpoint, AutoModelForCausalLMFactory) and not checkpoint.is_artifact
        if not is_plain or gguf_files.is_gguf(checkpoint.model):
            raise OptionError(
                "MTP layers are read only from checkpoints in transformers' format, and not from an artifact or a GGUF"
                " file. Name the original checkpoint in speculative_model."
            )
        assert isinstance(checkpoint, AutoModelForCausalLMFactory)
        self._checkpoint = checkpoint
        if _stated_count(checkpoint.config.get_text_config()) == 0:
            raise OptionError(f"The config of the checkpoint says that it has no MTP layer. {_OTHER_TYPE}")

    @property
    def model(self) -> str:
        return self._checkpoint.model

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        self._checkpoint.prefetch_checkpoint(force, skip_loading_weights)

    def _build_head(self, target_module: Any) -> HeadModule:
        from transformers import modeling_layers

        if not hasattr(modeling_layers, "MtpModel"):
            raise OptionError("This release of transformers has no MtpModel. Upgrade transformers.")
        config = target_module.config.get_text_config()
        self._check_may_have_layer(target_module)
        try:
            _fill_in_config(config)
            with parameters_on_meta():
                head: Any = modeling_layers.MtpModel(target_module, 1)
        except Exception as error:
            raise OptionError(
                f"transformers cannot build an MTP layer for {config.model_type} ({describe(error)}). {_OTHER_TYPE}"
            ) from error
        if type(head.layers[0]) is not modeling_layers.MtpLayer:
            raise OptionError(f"The MTP layer of {config.model_type} has hyper-connections. {_OTHER_TYPE}")
        head.layers[0].mtp_block.register_forward_hook(_only_hidden_states)
        _note_conversions(head, target_module)
        index = Path(self.model, _INDEX)
        if index.exists() and not self.skip_loading_weights:  # It is downloaded before the weights.
            self._check_keys(hub.read_json(index).get("weight_map") or (), head, config)
        # With positions, transformers would look for the boundaries of sequences in them. The engine has its own.
        create_masks = head.create_masks_for_mtp_layer
        head.create_masks_for_mtp_layer = lambda index, embeds, cache, _: create_masks(index, embeds, cache, None)
        return HeadModule(head, _run, head.shared_head, config.hidden_size, target_module)

    def _check_may_have_layer(self, target_module: Any) -> None:
        """Some configs do not count their MTP layers. Their models still know of the weights, so as to skip them."""
        config = self._checkpoint.config.get_text_config()
        skipped = target_module._keys_to_ignore_on_load_unexpected or ()
        if _stated_count(config) is None and not any("mtp" in pattern for pattern in skipped):
            raise OptionError(f"The config of this {config.model_type} checkpoint names no MTP layer. {_OTHER_TYPE}")

    def _check_keys(self, keys: Iterable[str], head: Any, config: Any) -> None:
        """Raises `CheckpointError` unless these keys hold an MTP layer in a layout that transformers knows."""
        selected = list(filter(None, map(partial(_select, _layer_pattern(config)), keys)))
        if not selected:
            raise CheckpointError(
                f"{self.model!r} holds no MTP weights. Fine-tuning and quantizing often drop them. Name a checkpoint"
                " that has them in speculative_model, or use another decoding_type."
            )
        names = set(map(key_renamer(head, head.state_dict()), selected))
        if not names >= {"layers.0.enorm.weight", "layers.0.hnorm.weight"}:
            raise CheckpointError(
                f"transformers does not know the layout of this {config.model_type} checkpoint's MTP weights, such as"
                f" {selected[0]}. {_OTHER_TYPE}"
            )

    def _open_checkpoint(self, head: Any, target_module: Any) -> Checkpoint:
        self.prefetch_checkpoint()
        config = target_module.config.get_text_config()
        files = hub.weight_files(Path(self.model))
        self._check_keys(list_tensors(files), head, config)
        wanted = "|".join([_layer_pattern(config), *getattr(target_module, "_keys_shared_with_mtp", ())])
        quant_format = parse_quant_config(self._checkpoint.get_quant_config(), self.model)
        try:
            return Checkpoint(files, head, False, quant_format, select=partial(_select, wanted))
        except CheckpointError as error:
            raise CheckpointError(
                f"Its weights do not fit the MTP layer that transformers builds for {config.model_type}. {error}"
            ) from None


def _only_hidden_states(layer: Any, args: Any, output: Any) -> Tensor:
    """Some decoder layers also return what the next one may reuse, such as the keys that an indexer has chosen."""
    return output[0] if isinstance(output, tuple) else output


def _note_conversions(head: Any, target_module: Any) -> None:
    """Tells the head how the checkpoint's keys become its own."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    if target_module.config.get_text_config() is not target_module.config:
        # The conversions of the whole model apply only to keys under its text model.
        target_module._weight_conversions = get_model_conversion_mapping(target_module.get_decoder())
    head._weight_conversions = head.get_weight_conversions(target_module)


def _layer_pattern(config: Any) -> str:
    """Matches the keys of MTP weights, which say so or are those of a layer after the last."""
    return rf"mtp|(^|\.)layers\.{config.num_hidden_layers}\."


def _stated_count(config: Any) -> int | None:
    counts = [getattr(config, name, None) for name in _COUNT_FIELDS]
    return next((count for count in counts if count is not None), None)


def _fill_in_config(config: Any) -> None:
    """Gives `MtpModel` what only some configs state: a layer has full attention, and the last layer's kind of MLP."""
    if not getattr(config, "num_mtp_layers", None):
        config.num_mtp_layers = 1
    if getattr(config, "layer_types", None) and not getattr(config, "mtp_layer_types", None):
        has_full = "full_attention" in config.layer_types
        config.mtp_layer_types = ["full_attention" if has_full else config.layer_types[-1]] * config.num_mtp_layers
    if getattr(config, "mlp_layer_types", None) and not getattr(config, "mtp_mlp_layer_types", None):
        config.mtp_mlp_layer_types = config.mlp_layer_types[-1:] * config.num_mtp_layers


def _select(pattern: str, key: str) -> str | None:
    """Returns the key of an MTP weight as a text model has it, and None for any other."""
    if not re.search(pattern, key):
        return None
    return key.replace("language_model.", "")


def _run(head: Any, input_ids: Tensor, position_ids: Tensor, hidden_states: Tensor) -> Tensor:
    return head._project_to_logits(head.forward_layer(0, hidden_states, position_ids, None, input_ids=input_ids))
