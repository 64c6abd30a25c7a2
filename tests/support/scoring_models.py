"""Tiny classifiers and rerankers, and what transformers gives for them."""

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification

from tests.support import tiny
from tests.support.sentence_models import ENCODER

MAX_TOKENS = 96
QUERY = "Where do cats sit?"
DOCUMENTS = ["A cat sits on the mat.", "x", "", "Größere Texte — with several sentences."]
PAIR_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}Answer:{% endif %}"
)


def save(folder, model_type="bert", auto_class=AutoModelForSequenceClassification, chat_template=None, **fields):
    """Writes a checkpoint whose tokenizer joins pairs as BERT's does. Returns its module."""
    torch.manual_seed(0)
    ids = {"vocab_size": tiny.VOCAB, "pad_token_id": tiny.EOS, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    sizes = ENCODER | {"num_key_value_heads": 2, "max_position_embeddings": 400, "num_labels": 1}
    module = auto_class.from_config(AutoConfig.for_model(model_type, **sizes | ids | fields))
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    module.save_pretrained(folder)
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A <turn>",
        pair="<s> $A <turn> $B:1 <turn>:1",
        special_tokens=[("<s>", tiny.BOS), ("<turn>", tiny.TURN)],
    )
    tokenizer.pad_token = "</s>"
    tokenizer.chat_template = chat_template
    tokenizer.model_max_length = MAX_TOKENS
    tokenizer.save_pretrained(folder)
    if getattr(module.config, "type_vocab_size", 0) > 1:
        names = ["input_ids", "token_type_ids", "attention_mask"]
        type(tokenizer).from_pretrained(folder, model_input_names=names).save_pretrained(folder)
    return module.eval()


@torch.no_grad()
def logits_of(module, tokenizer, *texts):
    """The logits for one text, or for one pair."""
    return module(**tokenizer(*[[text] for text in texts], truncation=True, return_tensors="pt")).logits[0]
