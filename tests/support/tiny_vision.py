"""Tiny vision-language checkpoints, images for them, and transformers' answers. Nothing here needs the network."""

import json

import numpy
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from autodeploy.factories.processor import load_processor
from tests.support import tiny

SPECIAL = ["<image>", "<start>", "<end>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE, START, END, VIDEO = range(259, 263)
TEXT = tiny.GROUPED | {"vocab_size": 270, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": None}
TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
PATCHED = TOWER | {"image_size": 48, "patch_size": 8}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 72}
QWEN_IDS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": START,
    "vision_end_token_id": END,
}
QWEN_TEXT = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}}
QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
QWEN_IMAGES |= {"size": {"shortest_edge": 256, "longest_edge": 4096}}
GATED_DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
GATED_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
SQUARE = {"height": 48, "width": 48}
# For each: the config, the processor's fields, the image processor's, and what the template writes for an image.
FAMILIES = {
    "llava": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": PATCHED, "image_token_index": IMAGE},
        {"processor_class": "LlavaProcessor", "patch_size": 8, "num_additional_image_tokens": 1}
        | {"vision_feature_select_strategy": "default"},
        {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 48}, "crop_size": SQUARE},
        "<image>",
    ),
    "idefics3": (
        {"text_config": TEXT | {"model_type": "llama"}, "vision_config": PATCHED, "image_token_id": IMAGE}
        | {"scale_factor": 2, "pad_token_id": None},
        {"processor_class": "Idefics3Processor", "image_seq_len": 9},
        {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 96}}
        | {"max_image_size": {"longest_edge": 48}},
        "<image>",
    ),
    "gemma3": (
        {
            "text_config": TEXT
            | {"head_dim": 16, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": PATCHED,
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE,
            "boi_token_index": START,
            "eoi_token_index": END,
        },
        {"processor_class": "Gemma3Processor", "image_seq_length": 36},
        {"image_processor_type": "Gemma3ImageProcessor", "size": SQUARE},
        "<start>",
    ),
    "qwen2_5_vl": (
        QWEN_IDS
        | {"text_config": QWEN_TEXT}
        | {"vision_config": QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]}},
        {"processor_class": "Qwen2_5_VLProcessor"},
        QWEN_IMAGES,
        "<start><image><end>",
    ),
    "qwen3_vl": (
        QWEN_IDS
        | {"text_config": QWEN_TEXT | {"head_dim": 12}}
        | {
            "vision_config": QWEN_TOWER
            | {"patch_size": 4, "deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
        },
        {"processor_class": "Qwen3VLProcessor"},
        QWEN_IMAGES,
        "<start><image><end>",
    ),
    "qwen3_5": (
        QWEN_IDS
        | {"text_config": QWEN_TEXT | GATED_DELTA | {"head_dim": 48}}
        | {"vision_config": QWEN_TOWER | {"patch_size": 4, "num_position_embeddings": 16}},
        {"processor_class": "Qwen3VLProcessor"},
        QWEN_IMAGES,
        "<start><image><end>",
    ),
}
TEMPLATE = (  # Like LLaVA's, it leaves the BOS to the tokenizer.
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder, family, dtype=torch.float32, **text_fields):
    fields, processor, image_processor, placeholder = FAMILIES[family]
    if text_fields:
        fields = fields | {"text_config": fields["text_config"] | text_fields}
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **json.loads(json.dumps(fields))))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    model.to(dtype).save_pretrained(folder)
    core = tiny.tokenizer().backend_tokenizer
    core.add_special_tokens(SPECIAL)
    named = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>", "video_token": "<video>"}
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<turn>", extra_special_tokens=named
    ).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(json.dumps(image_processor))
    start = "{{ bos_token }}" if family == "gemma3" else ""
    (folder / "chat_template.jinja").write_text(start + TEMPLATE.replace("PICTURE", placeholder))
    return folder


def make_image(seed, width=60, height=40):
    """Blots of colour, which survive scaling and compression."""
    coarse = numpy.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=numpy.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def chat(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"messages": [{"role": "user", "content": content}]}


class Reference:
    """transformers alone, from the messages to the logprobs."""

    def __init__(self, name, attention="eager"):
        options = {"dtype": torch.float32, "attn_implementation": attention}
        self.model = AutoModelForImageTextToText.from_pretrained(name, **options).eval()
        self.processor = load_processor(name, self.model.config, trust_remote_code=False)

    def inputs(self, prompt):
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        options["processor_kwargs"] = dict(prompt.get("mm_processor_kwargs", {}))
        return self.processor.apply_chat_template(prompt["messages"], **options)

    def assert_same(self, prompt, result):
        self.assert_continues(self.inputs(prompt), result)

    def assert_continues(self, inputs, result):
        """The same prompt tokens, the same greedy tokens, and the same logprobs."""
        output = result.outputs[0]
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        expected = self.model.generate(**inputs, max_new_tokens=output.length, **options)
        assert output.token_ids == expected.sequences[0, len(result.prompt_token_ids) :].tolist()
        rows = torch.cat(expected.logits).log_softmax(-1)
        steps = zip(rows, output.logprobs, strict=True)
        assert max(abs(p.logprob - row[token]) for row, step in steps for token, p in step.items()) < 1e-3
