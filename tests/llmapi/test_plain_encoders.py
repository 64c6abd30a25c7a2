"""Checkpoints that have no modules.json and cannot generate, against sentence-transformers."""

import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
)

from autodeploy import LLM, CheckpointError, RequestError
from autodeploy.config.llm_args import LlmArgs
from tests.support import tiny
from tests.support.sentence_models import ENCODER

TEXTS = ["A cat sits.", "x", "Größere Texte — with several sentences. " * 2]
DECODER = {"num_key_value_heads": 2, "tie_word_embeddings": False}
heavy = pytest.mark.heavy


def save(folder, auto_class, model_type, **fields):
    torch.manual_seed(0)
    ids = {"vocab_size": tiny.VOCAB, "pad_token_id": 1, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    config = AutoConfig.for_model(model_type, max_position_embeddings=130, **ENCODER | ids | fields)
    module = auto_class.from_config(config)
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    module.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return str(folder)


def assert_as_sentence_transformers(llm, name):
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(llm.embed(TEXTS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("auto_class", "model_type", "fields", "only_embeds"),
    [
        (AutoModelForMaskedLM, "bert", {}, True),
        (AutoModel, "distilbert", {}, True),
        (AutoModelForCausalLM, "bert", {"is_decoder": True}, False),
        (AutoModelForCausalLM, "roberta", {}, True),
        (AutoModelForCausalLM, "roberta", {"is_decoder": True}, False),
        (AutoModelForCausalLM, "gpt2", {}, False),
        (AutoModelForCausalLM, "llama", DECODER, False),
        (AutoModelForCausalLM, "llama", DECODER | {"is_causal": False}, True),
        (AutoModel, "llama", DECODER, True),
        (AutoModel, "llama", DECODER | {"tie_word_embeddings": True}, False),
    ],
)
def test_the_config_says_whether_a_model_only_embeds(tmp_path, auto_class, model_type, fields, only_embeds):
    factory = LlmArgs(model=save(tmp_path, auto_class, model_type, **fields)).create_factory()
    assert bool(factory.pooling) == only_embeds


@pytest.mark.parametrize(
    ("auto_class", "model_type", "fields", "options"),
    [
        (AutoModelForMaskedLM, "bert", {}, {}),
        pytest.param(AutoModelForMaskedLM, "roberta", {}, {}, marks=heavy),
        pytest.param(AutoModel, "distilbert", {}, {}, marks=heavy),
        pytest.param(AutoModel, "llama", DECODER, {}, marks=heavy),
        pytest.param(AutoModelForCausalLM, "llama", DECODER | {"is_causal": False}, {}, marks=heavy),
        pytest.param(AutoModelForCausalLM, "llama", DECODER, {"model_factory": "SentenceTransformer"}, marks=heavy),
    ],
)
def test_a_plain_checkpoint_embeds_as_in_sentence_transformers(tmp_path, auto_class, model_type, fields, options):
    folder = save(tmp_path / "model", auto_class, model_type, **fields)
    with LLM(folder, **options) as llm:
        assert llm.report.mode == "graph", llm.report.fallback_reason
        assert_as_sentence_transformers(llm, folder)
        with pytest.raises(RequestError, match="only embeds"):
            llm.generate("a")
        llm.save(tmp_path / "artifact")
    with LLM(tmp_path / "artifact") as llm:
        assert_as_sentence_transformers(llm, folder)


def test_a_classifier_embeds_if_that_is_asked_for(tmp_path):
    folder = save(tmp_path, AutoModelForSequenceClassification, "bert")
    with pytest.raises(CheckpointError, match="head for sequence classification"):
        LLM(folder, model_factory="AutoModelForCausalLM")
    with LLM(folder, model_factory="SentenceTransformer", mode="transformers") as llm:
        assert_as_sentence_transformers(llm, folder)


@heavy
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"])
def test_real_encoders(name):
    with LLM(name) as llm:
        assert llm.report.mode == "graph", llm.report.fallback_reason
        assert_as_sentence_transformers(llm, name)
