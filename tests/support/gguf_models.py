"""Writes GGUF files with the package `gguf`."""

import json

import gguf
import numpy
from gguf import GGMLQuantizationType as Type

from tests.support import tiny

# The bytes of a block at which a float16 scale or min starts.
_HALVES = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_HALVES |= {"Q6_K": (208,), "MXFP4": ()}


def write(path, metadata, tensors=None, **options):
    """Writes a file. A tensor is an array of floats, or a pair of bytes and their type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", "llama"), **options)
    for key, value in metadata.items():
        if value is not None and not key.startswith("GGUF."):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """The metadata, and the tensors as the package dequantizes them."""
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return {key: field.contents() for key, field in reader.fields.items()}, tensors


def random_blocks(type_name, *shape, seed=0):
    """Random bytes with scales that keep the values small. The package cannot quantize to most types."""
    generator = numpy.random.default_rng([seed, *shape])
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    blocks = generator.integers(256, size=(numpy.prod(shape) // block_size, block_bytes), dtype=numpy.uint8)

    def set_halves(size):
        for start in _HALVES.get(type_name, (0,)):
            values = size * generator.uniform(0.5, 1, (len(blocks), 1)) * generator.choice([-1, 1], (len(blocks), 1))
            blocks[:, start : start + 2] = values.astype(numpy.float16).view(numpy.uint8)

    if type_name == "MXFP4":
        blocks[:, 0] = generator.integers(119, 123, len(blocks))
    set_halves(1)
    set_halves(0.06 / gguf.dequantize(blocks, Type[type_name]).std())
    return blocks.reshape(*shape[:-1], -1), Type[type_name]


def tokenizer_metadata():
    """The keys for `tiny.tokenizer`."""
    vocabulary = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]["vocab"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*sorted(vocabulary, key=vocabulary.get), "<s>", "</s>", "<turn>", "[PAD0]", "[PAD1]"],
        "tokenizer.ggml.token_type": [1] * 256 + [3, 3, 3, 5, 5],
        "tokenizer.ggml.bos_token_id": tiny.BOS,
        "tokenizer.ggml.eos_token_id": tiny.EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }


def llama(usual_type, experts=0, **types):
    """The metadata and tensors of a Llama of one layer. `types` has those of the tensors that are not of the usual."""
    sizes = {
        "block_count": 1,
        "context_length": 128,
        "embedding_length": 256,
        "feed_forward_length": 256,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    shapes = {"attn_q": (256, 256), "attn_k": (128, 256), "attn_v": (128, 256), "attn_output": (256, 256)}
    tensors = {f"{name}_norm.weight": numpy.ones(256, numpy.float32) for name in ("output", "blk.0.attn", "blk.0.ffn")}
    if experts:
        sizes |= {"expert_count": experts, "expert_used_count": 2}
        shapes |= {f"ffn_{name}_exps": (experts, 256, 256) for name in ("gate", "up", "down")}
        tensors["blk.0.ffn_gate_inp.weight"] = numpy.random.default_rng(0).normal(size=(experts, 256)).astype("f")
    else:
        shapes |= {f"ffn_{name}": (256, 256) for name in ("gate", "up", "down")}
    for seed, (role, shape) in enumerate(shapes.items()):
        tensors[f"blk.0.{role}.weight"] = random_blocks(types.get(role, usual_type), *shape, seed=seed)
    tensors["token_embd.weight"] = random_blocks(types.get("token_embd", usual_type), tiny.VOCAB, 256)
    return {f"llama.{key}": value for key, value in sizes.items()} | tokenizer_metadata(), tensors
