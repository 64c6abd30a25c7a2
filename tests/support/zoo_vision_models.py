"""A tiny random checkpoint with a processor, and its reference outputs, for each image-text type in transformers.

Widths and depths are shrunk as for a text model. Images keep the sizes of the type's own image processor.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoModelForImageTextToText
from transformers.models.auto import feature_extraction_auto, image_processing_auto, video_processing_auto
from transformers.models.auto import modeling_auto as auto

from autodeploy.factories.processor import load_processor
from tests.support import tiny, tiny_vision, zoo_models
from tests.support.tiny_vision import chat, make_image
from tests.support.zoo_models import Config

VOCAB, NEW_TOKENS = 448, 4
PROMPTS = [chat(make_image(0, 120, 90), "What is it?"), chat("A ", make_image(1, 70, 150), "?"), chat("No image.")]
# As `zoo_models.SIZES`, for the fields of encoders and projectors.
SIZES = {
    r"(.*_)?(embed_dim|hidden_size|hidden_dim|output_dim|projection_dim)|output_channels|d_model|mlp_dim": 64,
}
# What the patterns cannot know. Keys are patterns on the model type, and a dotted field lies in a sub-config.
DEFAULTS: dict[str, Config] = {  # Arguments of the config, before it is shrunk.
    "gemma4(_unified)?": {"vision_config": {}},
    "mistral_large4": {"text_config": {"num_hidden_layers": 3}},
}
CONFIGS: dict[str, Config] = {
    "aria": {"vision_config.image_size": 490, "vision_config.patch_size": 14},
    "aya_vision": {"vision_config.image_size": 364},
    "deepseek_ocr2": {"text_config.mlp_layer_types": ["dense", "sparse"]}
    | {"vision_config.sam_config.downsample_channels": [64, 64]},
    "ernie4_5_vl_moe": {"text_config.rope_parameters.mrope_section": [3, 3, 2]},
    "gemma4": {"text_config.use_bidirectional_attention": "vision"},  # As in the larger models.
    "gemma4_unified": {"vision_config.output_proj_dims": 64, "text_config.sliding_window": 512},
    "deepseek_vl(_hybrid)?": {"vision_config.image_size": 384},
    "gemma3": {"vision_config.image_size": 256},
    "glm5_next": {"text_config.index_kpool": 2},
    "hy_v4_vl": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "idefics3|smolvlm": {"vision_config.image_size": 512, "vision_config.patch_size": 32},
    "janus": {"vq_config.base_channels": 32, "vq_config.channel_multiplier": [1], "vq_config.num_embeddings": 64},
    "kosmos-2.5": {"vision_config.patch_embed_hidden_size": 768},
    "llama4": {"vision_config.projector_input_dim": 64, "vision_config.projector_output_dim": 64}
    | {"vision_config.intermediate_size": 256, "vision_config.vision_output_dim": 64},
    "mllama": {"vision_config.intermediate_layers_indices": [0], "vision_config.vision_output_dim": 128}
    | {"vision_config.image_size": 112},
    "molmo[23]": {"adapter_config.vision_feature_layer": [1, 0]},
    "muse_glimmer": {"out_hidden_size": 256},
    "qwen(2_5|3)_omni.*": {"vision_start_token_id": 0},
    "step3p7": {"text_config.sliding_window": 8},
    "vipllava": {"vision_feature_layers": [-2, -1]},
}
PROCESSORS: dict[str, Config] = {
    "idefics3|smolvlm": {"image_seq_len": 64},
    "aya_vision": {"patch_size": 28},
    "llava_onevision": {"num_image_tokens": 729},
    "vipllava": {"vision_feature_select_strategy": "default"},
}
IMAGE_PROCESSORS: dict[str, Config] = {
    "aria": {"max_image_size": 490},
    "deepseek_vl(_hybrid)?": {"size": {"height": 384, "width": 384}},
    "idefics3|smolvlm": {"size": {"longest_edge": 1024}},
    "molmo2": {"max_crops": 1},
    "internvl|qianfan_ocr|aya_vision": {"max_patches": 2},
    "llava_onevision1_5": {"temporal_patch_size": 1},
    "paligemma": {"image_seq_length": 256},
}
TOKENS: dict[str, Config] = {"molmo2": {"image_patch_id": "<im_patch>"}}  # The config gets their ids.
PROCESSOR_CLASSES = {
    "cosmos3_omni": "Qwen3VLProcessor",
    "fast_vlm": "LlavaProcessor",
    "glm_ocr": "Glm46VProcessor",
    "glmga": "Glm46VProcessor",
    "kosmos-2": "Kosmos2Processor",
    "kosmos-2.5": "Kosmos2_5Processor",
    "qwen2_5_omni_thinker": "Qwen2_5OmniProcessor",
    "qwen3_omni_moe_thinker": "Qwen3OmniMoeProcessor",
}
NEED_AN_IMAGE = {"blip-2", "instructblip", "paligemma", "kosmos-2", "kosmos-2.5"}
PLACEHOLDERS = {
    "gemma3": "<boi_token>",
    "fuyu": "",
    "ovis2_5": "<image_token>",
    "ovis2": "<image>",
    "qianfan_ocr": "<image>",
}
# Other names under which a config has the id of one of the processor's tokens.
TOKEN_NAMES = {
    "vision_start": ("image_start", "boi", "start_image"),
    "vision_end": ("image_end", "eoi", "end_image"),
    "image_start": ("vision_start", "boi", "start_image"),
    "image_end": ("vision_end", "eoi", "end_image"),
}


def model_types() -> list[str]:
    return list(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)


EXCLUDED = {
    **dict.fromkeys(
        ("blip", "florence2", "pix2struct", "pp_formulanet", "t5gemma2", "udop", "vision-encoder-decoder"),
        "an encoder-decoder",
    ),
    **dict.fromkeys(("pi0", "pi05"), "it gives a robot's actions, not text"),
    "diffusion_gemma": "a diffusion model",
    "evolla": "it takes proteins, not images",
    "instructblipvideo": "it takes only video",
    "mistral4": "it has no vision encoder",
    "shieldgemma2": "a classifier",
}


def overrides(table: dict[str, Config], model_type: str) -> Config:
    return {k: v for pattern, fields in table.items() if re.fullmatch(pattern, model_type) for k, v in fields.items()}


def sub_configs(config: Config):
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            yield from sub_configs(value)


def source_of(cls: type) -> str:
    return inspect.getsource(importlib.import_module(cls.__module__))


def shrunk_config(model_type: str) -> Config:
    default = CONFIG_MAPPING[model_type](**overrides(DEFAULTS, model_type)).to_dict()
    config = zoo_models.shrink(default, model_type)
    if "window_size" in (default.get("vision_config") or {}):  # It is in pixels.
        config["vision_config"]["window_size"] = default["vision_config"]["window_size"]
    for part in sub_configs(config):
        for key, value in part.items():
            size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
            if size and type(value) is int:
                part[key] = min(size, value)
            elif re.fullmatch(r"vocab_size(_per_layer_input)?", key) and value == zoo_models.VOCAB:
                part[key] = VOCAB
            elif re.fullmatch("deepstack_visual_indexes|fullatt_block_indexes|global_attn_indexes", key) and value:
                part[key] = [1]
    text = config.get("text_config", config)
    rope = text.get("rope_parameters")
    model_class = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[CONFIG_MAPPING[model_type]]
    if text.get("head_dim", 16) is None:
        text["head_dim"] = 16
    if rope and "rope_type" in rope and re.search("mrope_section|get_rope_index", source_of(model_class)):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    for path, value in overrides(CONFIGS, model_type).items():
        *parents, key = path.split(".")
        part = config
        for parent in parents:
            part = part[parent]
        part[key] = value
        if value is ...:
            del part[key]
    return config


def save_tokenizer(processor_class: type, folder: Path) -> None:
    """Saves a tokenizer of bytes, with each special token that the processor's code writes out or asks it for."""
    source = source_of(processor_class)
    names = set(re.findall(r"tokenizer(?:\.|, \")(\w+_token)(?:_id)?\b", source))
    names -= {f"{name}_token" for name in ("bos", "eos", "pad", "unk", "sep", "cls", "mask")}
    named = {name: f"<{name}>" for name in sorted(names) if not name.startswith(("convert", "add_"))}
    written = sorted(
        set(re.findall(r"[\"'](<[^\s\"'{}<>]+>|\]<\][\w ]+\[>\[|\[[A-Z_]+\]|\|[A-Z]+\|)[\"']", source))
        - {"<s>", "</s>"}
    )
    named |= dict(re.findall(r"self\.(\w+_token) = \"(<[^\"]+>)\"\n", source))
    core = tiny.tokenizer().backend_tokenizer
    if processor_class.__name__ == "Kosmos2_5Processor":  # It writes the BOS, and takes no chat template.
        core.post_processor = tokenizers.processors.ByteLevel()
    core.add_special_tokens([*named.values(), *written])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<turn>", extra_special_tokens=named
    ).save_pretrained(folder)


def processor_class_of(model_type: str) -> type:
    if model_type in PROCESSOR_CLASSES:
        return getattr(transformers, PROCESSOR_CLASSES[model_type])
    return PROCESSOR_MAPPING[CONFIG_MAPPING[model_type]]


def image_processor_fields(model_type: str, vision: Config) -> Config:
    """Names the type's image processor, and gives it the encoder's sizes of an image and a patch."""
    has_grids = "grid_thw" in source_of(processor_class_of(model_type))
    names = {"torchvision": "Qwen2VLImageProcessor" if has_grids else "CLIPImageProcessor"}
    names = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(model_type, names)
    name = re.sub("Pil$", "", next(filter(None, names.values())))
    own = overrides(IMAGE_PROCESSORS, model_type)
    fields = {"image_processor_type": name} | own
    image_processor = getattr(transformers, fields["image_processor_type"])
    edge = vision.get("image_size")
    edge = edge[0] if isinstance(edge, list | tuple) else edge
    for key in ("size", "crop_size", "max_image_size"):
        default = getattr(image_processor, key, None)
        is_of_tile = isinstance(default, dict) and (key != "size" or "longest_edge" not in default)
        if edge and is_of_tile:
            fields[key] = dict.fromkeys(default, edge)
    for key in ("patch_size", "temporal_patch_size", "spatial_merge_size"):
        name = key.removeprefix("spatial_")
        if isinstance(vision.get(key), int) and isinstance(getattr(image_processor, name, None), int):
            fields[name] = vision[key]
    return fields | own


def save_processor(model_type: str, config: Config, folder: Path):
    """Writes the files of the type's own processor, and returns it."""
    processor_class = processor_class_of(model_type)
    vision = config.get("vision_config") or {}
    save_tokenizer(processor_class, folder)
    known = {"patch_size": vision.get("patch_size")} | config
    known["num_additional_image_tokens"] = int(vision.get("model_type") == "clip_vision_model")
    names = ("patch_size", "spatial_merge_size", "vision_feature_select_strategy", "num_additional_image_tokens")
    parameters = inspect.signature(processor_class.__init__).parameters
    fields = {name: known[name] for name in names if name in parameters and known.get(name) is not None}
    fields |= {"processor_class": processor_class.__name__} | overrides(PROCESSORS, model_type)
    fields["image_processor"] = image_processor_fields(model_type, vision)
    attributes = processor_class.get_attributes()
    if "video_processor" in attributes:
        name = video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES.get(model_type) or "Qwen2VLVideoProcessor"
        name = next(filter(None, name.values())) if isinstance(name, dict) else name
        fields["video_processor"] = {"video_processor_type": name, "draw_on_frames": False}
    for attribute in {"feature_extractor", "audio_processor"} & set(attributes):
        name = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type, "WhisperFeatureExtractor")
        fields[attribute] = {"feature_extractor_type": name}
    (folder / "processor_config.json").write_text(json.dumps(fields))
    default_config = CONFIG_MAPPING[model_type]()
    default_config.to_json_file(folder / "config.json")
    return load_processor(folder, default_config, trust_remote_code=False)


def token_of(processor, name: str) -> str | None:
    for owner in (processor, processor.tokenizer):
        for other in (name, *TOKEN_NAMES.get(name, ())):
            if token := getattr(owner, f"{other}_token", None):
                return str(token)
    return None


def fit_token_ids(model_type: str, config: Config, processor) -> None:
    """Gives the config the ids of the processor's tokens."""
    spare_ids = iter(range(VOCAB - 1, 0, -1))
    ids = {"bos": tiny.BOS, "eos": tiny.EOS, "pad": processor.tokenizer.pad_token_id}
    for part in sub_configs(config):
        for key in part:
            if (match := re.fullmatch(r"(\w+)_token_(id|index)", key)) and (name := match[1]) not in ids:
                own_id = getattr(processor.tokenizer, f"{name}_token_id", None)
                own_id = own_id or getattr(processor, f"{name}_token_id", None)
                token = token_of(processor, name)
                ids[name] = own_id or (token and processor.tokenizer.convert_tokens_to_ids(token)) or next(spare_ids)
            if match:
                part[key] = ids[match[1]]
    for key, token in overrides(TOKENS, model_type).items():
        config[key] = processor.tokenizer.convert_tokens_to_ids(token)


def random_model(model_type: str, config: Config):
    config = CONFIG_MAPPING[model_type].from_dict(config)
    return zoo_models.random_model(config, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING).eval()


def placeholder_of(model_type: str, processor) -> str:
    """What a chat template of the type writes for an image."""
    image = token_of(processor, "image") or ""
    if model_type in PLACEHOLDERS:
        return PLACEHOLDERS[model_type]
    if "grid_thw" in source_of(processor_class_of(model_type)):
        return f"{token_of(processor, 'vision_start') or ''}{image}{token_of(processor, 'vision_end') or ''}"
    return image


def save_checkpoint(model_type: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config = shrunk_config(model_type)
    processor = save_processor(model_type, config, folder)
    fit_token_ids(model_type, config, processor)
    random_model(model_type, config).save_pretrained(folder)
    template = tiny_vision.TEMPLATE.replace("PICTURE", placeholder_of(model_type, processor))
    (folder / "chat_template.jinja").write_text(template)


@torch.no_grad()
def build(model_type: str, folder: Path) -> list[Config]:
    """The reference's case for each of the `PROMPTS`. What the folder lacks is made."""
    if (folder / "cases.pt").exists():
        return torch.load(folder / "cases.pt")
    save_checkpoint(model_type, folder)
    model = AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager", dtype=torch.float32
    )
    processor = load_processor(folder, model.config, trust_remote_code=False)
    form = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    form["chat_template"] = (folder / "chat_template.jinja").read_text()
    options = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    cases = []
    for number, prompt in enumerate(PROMPTS[:2] if model_type in NEED_AN_IMAGE else PROMPTS):
        inputs = processor.apply_chat_template(prompt["messages"], **form)
        with zoo_models.stable_ties(model.get_decoder()):
            output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)
        logprobs = torch.cat(output.logits).log_softmax(-1)
        if not logprobs.max(-1).values.isfinite().all():
            raise ValueError("logits are not finite")
        tokens = output.sequences[0, -NEW_TOKENS:].tolist()
        token_ids = inputs["input_ids"][0].tolist()
        cases.append({"number": number, "prompt": token_ids, "tokens": tokens, "logprobs": logprobs})
    torch.save(cases, folder / "cases.part")
    (folder / "cases.part").rename(folder / "cases.pt")
    return cases
