"""`model_kwargs` in nested configs and in lists of layers, the names of `model_factory`, and the advice of errors."""

import pytest
from transformers import CONFIG_MAPPING

from autodeploy import LLM, LlmArgs, OptionError
from autodeploy.factories import AutoModelForCausalLMFactory
from tests.support import tiny, tiny_vision


def overridden(folder, config, **overrides):
    config.save_pretrained(folder)
    return AutoModelForCausalLMFactory(str(folder), overrides).config


def test_a_nested_config_is_cut_and_its_neighbour_is_not(tmp_path):
    full = CONFIG_MAPPING["gemma3"](text_config={"num_hidden_layers": 12}, vision_config={"num_hidden_layers": 12})
    config = overridden(tmp_path, full, text_config={"num_hidden_layers": 5})
    assert config.text_config.layer_types == full.text_config.layer_types[:5]
    assert config.vision_config.num_hidden_layers == 12


def test_every_list_of_layers_is_cut_and_no_other(tmp_path):
    lists = {"no_rope_layers": [0, 1, 0], "widths": [5, 6, 7], "sparse": {"every": [1, 2, 3], "pair": [1, 2]}}
    full = CONFIG_MAPPING["smollm3"](num_hidden_layers=3, eos_token_id=[1, 2, 3], **lists)
    config = overridden(tmp_path, full, num_hidden_layers=2)
    assert (config.no_rope_layers, config.widths, len(config.layer_types)) == ([0, 1], [5, 6], 2)
    assert (config.sparse, config.eos_token_id) == ({"every": [1, 2], "pair": [1, 2]}, [1, 2, 3])


def test_a_pair_of_limits_is_kept_with_its_infinity(tmp_path):
    config = overridden(tmp_path, CONFIG_MAPPING["mamba2"](num_hidden_layers=2), num_hidden_layers=1)
    assert list(config.time_step_limit) == [0.0, float("inf")]


def test_a_derived_list_follows_what_it_is_derived_from(tmp_path):
    full = CONFIG_MAPPING["smollm3"](num_hidden_layers=4)
    assert overridden(tmp_path, full, no_rope_layer_interval=2, num_hidden_layers=3).no_rope_layers == [1, 0, 1]
    assert overridden(tmp_path, full, num_hidden_layers=5).no_rope_layers == [1, 1, 1, 0, 1]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"text_config": {"num_hiden_layers": 1}}, "'text_config.num_hiden_layers'.*Did you mean 'num_hidden_layers'"),
        ({"num_hidden_layers": 1}, "inside 'text_config'"),
        ({"text_config": {"num_hidden_layers": -1}}, "positive integer"),
    ],
)
def test_a_bad_nested_override_is_rejected(tmp_path, overrides, reason):
    with pytest.raises(OptionError, match=reason):
        overridden(tmp_path, CONFIG_MAPPING["gemma3"](), **overrides)


def test_the_factory_names_of_autodeploy_work(checkpoint, tmp_path):
    tiny_vision.save(tmp_path, "gemma3")

    def auto_class(model, name):
        return LlmArgs(model=model, model_factory=name).create_factory().auto_class

    assert auto_class(tmp_path, "Gemma4ForConditionalGeneration") == "AutoModelForImageTextToText"
    assert auto_class(checkpoint, "Qwen3_5MoeForConditionalGeneration") == "AutoModelForCausalLM"
    assert auto_class(checkpoint, "NemotronFlashForCausalLM") == "AutoModelForCausalLM"
    with pytest.raises(OptionError, match="Unknown model_factory"):  # Its author has forgotten to register it.
        auto_class(checkpoint, "MyOwnForCausalLM")


def test_a_length_past_dynamic_rope_gets_no_advice_that_changes_the_model(tmp_path):
    with pytest.raises(OptionError, match=r"800 positions that this model can run\. Lower it, or leave it unset\.$"):
        LLM(tiny.save(tmp_path, "dynamic-rope"), max_seq_len=801)
