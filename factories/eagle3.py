"""The factory of an EAGLE-3 head in the format of the `speculators` library.

A head is a small transformers model, whose first layer attends over the token's embedding and a hidden state side by
side. For a draft's first token, that state is a projection of several of the target's. Then it is the head's own.
"""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor, nn

from autodeploy.errors import CheckpointError, OptionError, describe
from autodeploy.factories.base import ModelFactory
from autodeploy.factories.checkpoint import Checkpoint
from autodeploy.factories.draft_head import DraftHeadFactory, HeadModule
from autodeploy.factories.formats import parse_quant_config
from autodeploy.factories.on_meta import parameters_on_meta
from autodeploy.factories.tensor_index import StoredTensor, list_tensors
from autodeploy.graph.hidden_states import AFTER_NORM
from autodeploy.store import hub


class _HeadConfig(BaseModel):
    """The fields of a head's config.json that shape it, with the defaults of `speculators`."""

    transformer_layer_config: dict[str, Any]
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False  # One norm over all the target's states.
    fc_norm: bool = False  # A norm for each of them.
    norm_output: bool = False  # Its own state is taken after its last norm.
    quantization_config: dict[str, Any] | None = None


class Eagle3Factory(DraftHeadFactory):
    """An EAGLE-3 head. Without embeddings of its own, it takes the target's.

    Args:
        name: Its Hub name or folder.
        target: The factory of the model that it drafts for.
        layers_to_capture: TensorRT-LLM's `eagle3_layers_to_capture`, in place of the layers that its config names.
        skip_loading_weights: Whether it gets random weights.
    """

    def __init__(
        self, name: str, target: ModelFactory, layers_to_capture: Sequence[int] | None, skip_loading_weights: bool
    ) -> None:
        super().__init__(name, target, skip_loading_weights)
        self._folder = hub.fetch(name, None, weights=False, code=False)
        self._config = _read_config(name, self._folder)
        self._layer_config = _layer_config(name, self._config.transformer_layer_config)
        self._target_config = self.target.config.get_text_config()
        self._check_fits_target()
        self.target_layer_ids = self._choose_layer_ids(layers_to_capture)
        self.own_layer_id = AFTER_NORM if self._config.norm_output else self._layer_config.num_hidden_layers

    @property
    def model(self) -> str:
        return str(self._folder)

    def prefetch_checkpoint(self, force: bool = False, skip_loading_weights: bool | None = None) -> None:
        if not self.skip_loading_weights:
            hub.fetch_weights(self._model, self._folder)

    def _check_fits_target(self) -> None:
        sizes = {
            "hidden_size": self._config.target_hidden_size or self._layer_config.hidden_size,
            "vocab_size": self._layer_config.vocab_size,
        }
        for field, size in sizes.items():
            target_size = getattr(self._target_config, field, None)
            if size != target_size:
                raise OptionError(
                    f"{self._model!r} is made for a model whose {field} is {size}, and the target's is {target_size}."
                    " Choose a head that was trained for the target."
                )

    def _choose_layer_ids(self, layers_to_capture: Sequence[int] | None) -> tuple[int, ...]:
        num_layers = self._target_config.num_hidden_layers
        stated = self._config.eagle_aux_hidden_state_layer_ids
        layer_ids = stated or [2, num_layers // 2, num_layers - 3]
        num_states = len(layer_ids)
        valid = set(range(num_layers + 1))
        source = f"{self._model!r} reads the hidden states {layer_ids}"
        if layers_to_capture:  # These name the layers that give the states, and -1 is the last norm.
            layer_ids = [layer + 1 for layer in sorted(layers_to_capture) if layer >= 0]
            layer_ids += [AFTER_NORM] * layers_to_capture.count(-1)
            valid.add(AFTER_NORM)
            source = f"eagle3_layers_to_capture is {list(layers_to_capture)}"
        if len(set(layer_ids)) != num_states or not valid.issuperset(layer_ids):
            raise OptionError(
                f"{source}, but it needs {num_states} different ones among the target's {num_layers} layers. Choose a"
                " head that was trained for the target, or name its layers in eagle3_layers_to_capture."
            )
        return tuple(layer_ids)

    @cached_property
    def _stored(self) -> dict[str, StoredTensor]:
        self.prefetch_checkpoint()
        return list_tensors(hub.weight_files(self._folder))

    def token_ids(self) -> Tensor | None:
        size = self._config.draft_vocab_size
        vocab_size = self._layer_config.vocab_size
        if size == vocab_size or self.skip_loading_weights:
            return None
        offsets = self._stored.get("d2t")
        if offsets is None or offsets.shape != (size,):
            raise CheckpointError(f"{self._model!r} lacks d2t, which maps each of its {size} tokens to the target's.")
        token_ids = torch.arange(size) + offsets.read().long()
        if token_ids.min() < 0 or token_ids.max() >= vocab_size:
            raise CheckpointError(f"d2t in {self._model!r} leads beyond the target's {vocab_size} tokens.")
        return token_ids

    def _build_head(self, target_module: Any) -> HeadModule:
        from transformers import AutoModel

        layer_config = copy.deepcopy(self._layer_config)
        state_width = self._target_config.hidden_size
        num_states = len(self.target_layer_ids)
        try:
            with parameters_on_meta():
                head: Any = AutoModel.from_config(layer_config, attn_implementation="eager", dtype=torch.float32)
                _add_head_layers(head, self._config, state_width, num_states)
        except Exception as error:
            raise CheckpointError(
                f"No EAGLE-3 head can be built from the {layer_config.model_type} layers of {self._model!r}"
                f" ({describe(error)})."
            ) from error
        if self.skip_loading_weights or "embed_tokens.weight" not in self._stored:
            if layer_config.hidden_size != state_width:
                raise CheckpointError(f"{self._model!r} lacks embed_tokens.weight, and the target's has another width.")
            head.embed_tokens = target_module.get_input_embeddings()
        input_width = num_states * state_width + layer_config.hidden_size
        return HeadModule(head, partial(_run, self._config), head.lm_head, input_width, target_module)

    def _open_checkpoint(self, head: Any, target_module: Any) -> Checkpoint:
        quant_format = parse_quant_config(self._config.quantization_config or {}, self._model)
        return Checkpoint(hub.weight_files(self._folder), head, False, quant_format, select=_standard_key)


def _read_config(name: str, folder: Path) -> _HeadConfig:
    path = folder / "config.json"
    fields = hub.read_json(path)
    kind = fields.get("speculators_model_type")
    if kind is None:
        raise OptionError(
            f"{name!r} is not in the format of the speculators library: its config.json has no speculators_model_type."
            " If it is an EAGLE-3 head, `speculators convert` makes that format from it."
        )
    if kind != "eagle3":
        raise OptionError(f"{name!r} is a speculator of the type {kind!r}, and only 'eagle3' is supported.")
    try:
        return _HeadConfig.model_validate(fields)
    except ValidationError as errors:
        error = errors.errors()[0]
        raise hub.damaged(path, ValueError(f"{'.'.join(map(str, error['loc']))}: {error['msg']}")) from None


def _layer_config(name: str, fields: dict[str, Any]) -> Any:
    """Returns the transformers config of a head's layers."""
    from transformers import AutoConfig

    fields = {"model_type": "qwen3"} | fields
    rope = fields.get("rope_parameters")
    if isinstance(rope, dict) and "sliding_attention" in rope:  # All of a head's layers take this one.
        fields["rope_parameters"] = rope["sliding_attention"]
    try:
        config = AutoConfig.for_model(**fields)
    except Exception as error:
        raise CheckpointError(
            f"transformers cannot use the transformer_layer_config of {name!r} ({describe(error)})"
        ) from error
    if (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor", 1) != 1:
        raise OptionError(f"{name!r} has a partial_rotary_factor, which its layers lack. Choose another head.")
    return config


def _standard_key(key: str) -> str:
    return key.replace("midlayer.", "layers.0.")


def _add_head_layers(head: Any, config: _HeadConfig, state_width: int, num_states: int) -> None:
    """Turns a plain decoder into a head, under the names that checkpoints have."""
    width = head.config.hidden_size
    norm_class: Any = type(head.norm)
    make_norm = partial(norm_class, eps=head.config.rms_norm_eps)
    first = head.layers[0]
    first.hidden_norm = make_norm(width)
    for name in ("q_proj", "k_proj", "v_proj"):
        narrow = getattr(first.self_attn, name)
        setattr(first.self_attn, name, nn.Linear(2 * width, narrow.out_features, bias=narrow.bias is not None))
    head.fc = nn.Linear(num_states * state_width, width, bias=False)
    head.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
    if config.norm_before_fc:
        head.input_norm = make_norm(num_states * state_width)
    if config.fc_norm:
        head.fc_norm = nn.ModuleList(make_norm(state_width) for _ in range(num_states))


def _run(config: _HeadConfig, head: Any, input_ids: Tensor, position_ids: Tensor, hidden_states: Tensor) -> Tensor:
    """Runs a head on the target's states and its own, side by side. One of the two is zero, so one plan serves both."""
    target_states, own_state = hidden_states.split([head.fc.in_features, head.fc.out_features], dim=-1)
    if config.norm_before_fc:
        target_states = head.input_norm(target_states)
    if config.fc_norm:
        parts = target_states.chunk(len(head.fc_norm), dim=-1)
        target_states = torch.cat([norm(part) for norm, part in zip(head.fc_norm, parts, strict=True)], dim=-1)
    x = head.fc(target_states) + own_state

    first = head.layers[0]
    embeddings = head.embed_tokens(input_ids)
    normed = first.hidden_norm(x)
    attention_input = torch.cat([first.input_layernorm(embeddings), normed], dim=-1)
    if config.norm_before_residual:
        x = normed
    rotation = head.rotary_emb(x, position_ids)
    masks = [_mask(head.config, index, input_ids.shape[1]) for index in range(len(head.layers))]
    with first.input_layernorm.register_forward_hook(lambda *_: attention_input):
        for layer, mask in zip(head.layers, masks, strict=True):
            x = layer(x, attention_mask=mask, position_embeddings=rotation)
    return head.lm_head(head.norm(x))


def _mask(config: Any, layer_index: int, length: int) -> Tensor:
    """Returns a layer's causal mask. `layer_types` holds here even for a kind of model that has no such field."""
    positions = torch.arange(length)
    distances = positions[:, None] - positions[None, :]
    allowed = distances >= 0
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer_index] == "sliding_attention" and getattr(config, "sliding_window", None):
        allowed = allowed & (distances < config.sliding_window)
    return torch.where(allowed, 0.0, torch.finfo(torch.float32).min).expand(1, 1, length, length)
