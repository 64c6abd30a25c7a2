"""Tiny embedding checkpoints that sentence-transformers itself writes."""

import torch
from transformers import AutoConfig, AutoModel

from tests.support import tiny

ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 96}


def save_sentences(folder, family, modes, dense=False, chat_template=None, **settings):
    """A checkpoint that sentence-transformers has written, and its model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    ids = {"vocab_size": tiny.VOCAB, "pad_token_id": 1, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    extra = {"num_key_value_heads": 2, "head_dim": 16} if family == "qwen3" else {}
    module = AutoModel.from_config(AutoConfig.for_model(family, max_position_embeddings=130, **ENCODER | ids | extra))
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    module.save_pretrained(folder / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder / "base")
    parts = [
        modules.Transformer(str(folder / "base"), max_seq_length=100),
        modules.Pooling(64, modes, include_prompt=not settings),
        *([modules.Dense(64 * len(modes), 24), modules.Normalize()] if dense else []),
    ]
    model = SentenceTransformer(modules=parts, device="cpu", **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model
