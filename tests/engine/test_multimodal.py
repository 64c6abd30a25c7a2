"""Tiny vision-language models against transformers, and what the engine does around their images."""

import base64
import io
import json
import shutil
import threading
from functools import cache

import numpy
import pytest
import torch
from cachetools import LRUCache
from PIL import Image
from safetensors.torch import load_file, save_file

from autodeploy import LLM, ADInputProcessor, DeploymentError, LlmArgs, RequestError, SamplingParams
from autodeploy.cli.main import main
from autodeploy.engine.multimodal import encoder as vision_encoder
from autodeploy.engine.multimodal.inputs import MultimodalInputs, Tile
from autodeploy.factories import image_text
from autodeploy.factories.vision import Vision
from autodeploy.loader.verification import multimodal
from tests.support import tiny, tiny_vision
from tests.support.tiny_vision import IMAGE, chat, make_image
from tests.support.zoo_models import needs_state_functions

RED, BLUE = Image.new("RGB", (60, 40), "red"), Image.new("RGB", (60, 40), "blue")
LONG = "A text before the image, which fills a block or two of the cache. "
MIXED = [
    chat(make_image(0), "What is it?"),
    chat("No image here."),
    chat("One ", make_image(1, 30, 70), " and another ", make_image(2, 90, 50), " differ?"),
    chat(make_image(3), make_image(4, 20, 64), make_image(3)),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda family: tiny_vision.save(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def deployed(folder):
    """Its steps are shorter than any image, and its cache holds too little for all requests at once."""
    made = []

    @cache
    def deploy(family):
        options = {"max_num_tokens": 7, "kv_cache_config": {"max_tokens": 352}, "max_seq_len": 350, "num_threads": 1}
        made.append(LLM(folder(family), disable_overlap_scheduler=family == "idefics3", **options))
        return made[-1], tiny_vision.Reference(folder(family))

    yield deploy
    for llm in made:
        llm.shutdown()


@pytest.fixture
def encoded(monkeypatch):
    """The inputs of each run of any vision encoder, from now on."""
    calls, sliced_call = [], vision_encoder.SlicedCall
    monkeypatch.setattr(vision_encoder, "SlicedCall", lambda encode: calls.append(*encode.args) or sliced_call(encode))
    return calls


def answer(llm, prompts, **params):
    return tiny.generate(llm, prompts, **{"max_tokens": 6, "logprobs": 5} | params)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=needs_state_functions if name == "qwen3_5" else ()) for name in tiny_vision.FAMILIES],
)
def test_images_of_any_size_and_order_batched_beside_text_match_transformers(deployed, family):
    llm, reference = deployed(family)
    assert (llm.report.mode, llm.report.vision_fallback_reason) == ("graph", None)
    matmuls = [name for name, part in reference.model.named_modules() if isinstance(part, torch.nn.Linear)]
    num_in_encoder = sum("language_model" not in x and "text_model" not in x and ".head." not in x for x in matmuls) - 1
    assert llm.report.vision_kernels["linear layers"] >= num_in_encoder > 8
    assert llm.report.vision_kernels["attentions"] >= 2
    for _ in range(2):  # The second time from the caches.
        for prompt, result in zip(MIXED, answer(llm, MIXED), strict=True):
            reference.assert_same(prompt, result)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_a_preempted_request_keeps_its_image(deployed, family):
    llm, reference = deployed(family)
    prompts = [chat(make_image(seed), "?") for seed in (5, 6, 7, 8)]
    llm.get_stats(0)
    results = answer(llm, prompts, max_tokens=70)
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats(0))
    for prompt, result in zip(prompts[2:], results[2:], strict=True):
        reference.assert_same(prompt, result)


def test_transformers_mode_takes_images_too(folder, deployed):
    with LLM(folder("gemma3"), mode="transformers", max_num_tokens=7, num_threads=1) as llm:
        for prompt, result in zip(MIXED, answer(llm, MIXED), strict=True):
            deployed("gemma3")[1].assert_same(prompt, result)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl"])
def test_the_same_question_on_red_and_then_blue_shares_only_the_text_before(deployed, family):
    llm, reference = deployed(family)
    prompts = [chat(LONG, colour, "Which colour is it? " * 2) for colour in (RED, BLUE, RED)]
    red, blue, again = results = [answer(llm, prompt) for prompt in prompts]
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_same(prompt, result)
    assert abs(red.outputs[0].cumulative_logprob - blue.outputs[0].cumulative_logprob) > 0.01
    assert blue.cached_tokens == 64 < blue.prompt_token_ids.index(IMAGE)
    assert again.cached_tokens == (len(again.prompt_token_ids) - 1) // 32 * 32


def test_the_prompt_is_scored_through_a_bidirectional_image(deployed):
    llm, reference = deployed("gemma3")
    result = answer(llm, MIXED[2], return_context_logits=True)
    with torch.no_grad():
        expected = reference.model(**reference.inputs(MIXED[2])).logits[0]
    assert (result.context_logits - expected).abs().max() < 1e-3


@pytest.mark.parametrize(("family", "tiles"), [("llava", 1), ("idefics3", 5), ("qwen2_5_vl", 1)])
def test_the_vision_encoder_runs_once_for_each_distinct_image(deployed, encoded, family, tiles):
    llm, _ = deployed(family)
    encoded.clear()
    first, second = make_image(10), make_image(11, 70, 50)
    prompts = [chat("a", first), chat("b", second, "c", numpy.array(first)), chat("d", second)]
    answer(llm, prompts, n=2, temperature=1.0)
    answer(llm, chat("e", first))
    assert len(encoded) == 2 * tiles
    llm.generate(prompts[0], SamplingParams(max_tokens=1), use_tqdm=False, cache_salt="another tenant")
    assert len(encoded) == 3 * tiles


def test_an_image_in_cached_blocks_needs_no_vision_encoder(deployed, encoded, monkeypatch):
    llm, reference = deployed("llava")
    engine = llm._executor._thread._args[0]
    monkeypatch.setattr(engine.runner.vision_encoder, "_cache", LRUCache(0))
    encoded.clear()
    answer(llm, chat(make_image(12), LONG, "?"))
    reference.assert_same(prompt := chat(make_image(12), LONG, "!"), answer(llm, prompt))
    assert len(encoded) == 1
    answer(llm, chat("Elsewhere: ", make_image(12)))
    assert len(encoded) == 2


def test_the_feature_cache_is_bounded_and_drops_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setattr(vision_encoder, "CACHE_BYTES", 2 * 16)
    encoder = vision_encoder.VisionEncoder(lambda inputs: torch.zeros(1, 4))
    for key in (b"a", b"b", b"a", b"c"):
        encoder.encode_next([Tile(key, {}, [0])])
    assert [tile.key for tile in encoder.fill_from_cache([Tile(key, {}, [0]) for key in (b"a", b"b", b"c")])] == [b"b"]


def test_features_too_large_for_the_cache_still_reach_every_copy_of_the_tile(monkeypatch):
    monkeypatch.setattr(vision_encoder, "CACHE_BYTES", 15)
    encoder = vision_encoder.VisionEncoder(lambda inputs: torch.zeros(1, 4))
    tiles = [Tile(key, {}, [0]) for key in (b"a", b"b", b"a")]
    encoder.encode_next(tiles)
    assert [tile.features is not None for tile in tiles] == [True, False, True]


def test_a_stream_gets_a_token_between_any_two_tiles(deployed, encoded, monkeypatch):
    llm, _ = deployed("idefics3")
    encode_next = vision_encoder.VisionEncoder.encode_next
    monkeypatch.setattr(vision_encoder.VisionEncoder, "encode_next", lambda self, tiles, _: encode_next(self, tiles))
    submitted, tiles_at_token = threading.Event(), []

    def note(*_):
        submitted.wait()
        tiles_at_token.append(len(encoded))

    encoded.clear()
    stream = llm.generate_async("Hi", SamplingParams(max_tokens=10, ignore_eos=True, logits_processor=note))
    try:
        with_images = llm.generate_async(chat(make_image(13)), SamplingParams(max_tokens=1))
    finally:
        submitted.set()
    stream.result(), with_images.result()
    assert set(tiles_at_token) >= {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda features: 1 / 0, r"vision encoder failed \(ZeroDivisionError"),
        (lambda features: features * torch.nan, "not finite"),
        (lambda features: features[1:], "35 embeddings for 36 placeholders"),
    ],
)
def test_a_fault_of_the_vision_encoder_fails_that_request_alone(deployed, monkeypatch, fault, reason):
    llm, reference = deployed("llava")
    encoder = llm._executor._thread._args[0].runner.vision_encoder
    monkeypatch.setattr(encoder, "_encode", lambda inputs, encode=encoder._encode: fault(encode(inputs)))
    params = SamplingParams(max_tokens=6, logprobs=5, ignore_eos=True)
    failed, fine = llm.generate([chat(make_image(14)), MIXED[1]], params, use_tqdm=False, return_errors=True)
    with pytest.raises(RequestError, match=reason):
        raise failed
    reference.assert_same(MIXED[1], fine)


def process(llm, prompt, **params):
    token_ids, extra = llm.input_processor(prompt, SamplingParams(**params))
    return token_ids, extra and {name: tensor.tolist() for name, tensor in extra["multimodal_data"].items()}


def test_an_image_in_every_form_and_place_gives_the_tensors_of_the_processor(deployed, tmp_path):
    llm, reference = deployed("llava")
    image = make_image(0)
    tensor = torch.tensor(numpy.array(image)).permute(2, 0, 1)
    image.save(path := tmp_path / "a.png")
    (exif := Image.Exif())[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(turned := io.BytesIO(), "PNG", exif=exif)
    inputs = reference.inputs(chat(*[image] * 5))
    expected = inputs["input_ids"][0].tolist(), {"pixel_values": inputs["pixel_values"].tolist()}
    text = "user: " + "<image>" * 5 + "</s>assistant:"
    for images in ([image, str(path), turned.getvalue(), tensor, tensor / 255], torch.stack([tensor] * 5)):
        assert process(llm, {"prompt": text, "multi_modal_data": {"image": images}}) == expected
    url = "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    parts = [{"type": "image", key: value} for key, value in {"image": tensor, "path": path, "url": url}.items()]
    parts += [{"type": "image_url", "image_url": value} for value in (url, {"url": url, "detail": "auto"})]
    assert process(llm, {"messages": [{"role": "user", "content": parts}]}) == expected
    assert process(llm, {"prompt": "<image>", "multi_modal_data": {"image": tensor}})[0].count(IMAGE) == 36


@pytest.mark.parametrize("family", ["llava", "idefics3", "qwen2_5_vl"])
def test_any_shape_of_image_is_taken_and_keeps_its_colour(deployed, family):
    llm, _ = deployed(family)
    for size in [(1, 1), (3, 3), (50, 1), (3, 50), (1, 3)]:
        pixels = llm.input_processor(chat(Image.new("RGB", size, "red")), SamplingParams())[1]["multimodal_data"]
        usual = llm.input_processor(chat(RED), SamplingParams())[1]["multimodal_data"]
        assert pixels["pixel_values"].unique().allclose(usual["pixel_values"].unique())
    assert answer(llm, chat(make_image(0, 900, 2))).outputs[0].length == 6


@pytest.mark.parametrize("family", ["llava", "gemma3"])
def test_there_is_one_bos_and_no_image_means_plain_text(deployed, family):
    llm, _ = deployed(family)
    assert [process(llm, prompt)[0].count(tiny.BOS) for prompt in MIXED] == [1] * len(MIXED)
    assert process(llm, {"prompt": "Hi", "multi_modal_data": {"image": []}}) == (llm.tokenizer.encode("Hi"), None)


@pytest.mark.parametrize("own_bos", ["", "<s>"])
def test_a_chat_gets_only_the_bos_that_its_processor_adds(deployed, monkeypatch, own_bos):
    _, reference = deployed("llava")
    processor = reference.processor
    call = type(processor).__call__

    def without_special_tokens(self, text, **options):
        texts = [own_bos + each for each in ([text] if isinstance(text, str) else text)]
        return call(self, text=texts, **{"add_special_tokens": False} | options)

    monkeypatch.setattr(type(processor), "__call__", without_special_tokens)
    input_processor = ADInputProcessor(processor.tokenizer, processor)
    for prompt in MIXED[:2]:
        token_ids, _ = input_processor(prompt, SamplingParams())
        assert token_ids == reference.inputs(prompt)["input_ids"][0].tolist()
        assert token_ids.count(tiny.BOS) == bool(own_bos)


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
@pytest.mark.parametrize("images", [[], [make_image(0)]], ids=["alone", "with an image"])
def test_a_placeholder_that_is_typed_in_a_message_stays_text(deployed, family, images):
    llm, reference = deployed(family)
    result = answer(llm, chat("Is <image> or <start> ", *images, " like <video>?"))
    plain = chat("Is {image> or {start> ", *images, " like {video>?")
    curly, angle = llm.tokenizer.convert_tokens_to_ids(["{", "<"])
    inputs = reference.inputs(plain)
    inputs["input_ids"][inputs["input_ids"] == curly] = angle
    reference.assert_continues(inputs, result)


def test_truncation_takes_text_but_never_part_of_an_image(deployed):
    llm, reference = deployed("gemma3")
    inputs = reference.inputs(prompt := chat(LONG, make_image(0), "?"))
    keep = inputs["input_ids"].shape[1] - inputs["input_ids"][0].tolist().index(tiny_vision.START)
    cut = {name: x if name == "pixel_values" else x[:, -keep:] for name, x in inputs.items()}
    reference.assert_continues(cut, answer(llm, prompt, truncate_prompt_tokens=keep))
    for too_few in (keep - 1, keep - 20, 3):
        with pytest.raises(ValueError, match=f"would cut into an image. Raise it to {keep}"):
            answer(llm, prompt, truncate_prompt_tokens=too_few)


def test_options_reach_the_image_processor(deployed):
    llm, reference = deployed("idefics3")
    result = answer(llm, prompt := chat(make_image(0)) | {"mm_processor_kwargs": {"do_image_splitting": False}})
    assert result.prompt_token_ids.count(IMAGE) == 9
    reference.assert_same(prompt, result)


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        (
            {"prompt": "<image>", "multi_modal_data": {"image": [RED, RED]}},
            "1 of the placeholder <image>, and 2 images",
        ),
        ({"prompt": "<image><image>", "multi_modal_data": {"image": RED}}, "2 of the placeholder <image>, and 1 im"),
        ({"prompt": "Hi", "multi_modal_data": {"image": RED}}, "0 of the placeholder <image>, and 1 im"),
        ("<image>", "1 of the placeholder <image>, and 0 im"),
        (chat(RED) | {"chat_template": "{{ messages[0].role }}"}, "chat template that shows them"),
        (chat("Hi") | {"multi_modal_data": {"image": [RED]}}, "'messages' cannot go with 'multi_modal_data'"),
        (chat(RED, b"junk"), "Image 1 is damaged"),
        (chat(*[RED] * 10), "leaves room for 349"),
        (chat(RED) | {"mm_processor_kwargs": {"crop_sise": 3}}, "Did you mean 'crop_size'"),
        (chat(RED) | {"mm_processor_kwargs": {"size": "big"}}, "processor rejects these images"),
    ],
)
def test_a_bad_request_is_refused_alone(deployed, prompt, reason):
    llm, _ = deployed("llava")
    refused, fine = llm.generate([prompt, chat(RED)], SamplingParams(max_tokens=1), use_tqdm=False, return_errors=True)
    with pytest.raises(ValueError, match=reason):
        raise refused
    assert fine.outputs[0].length == 1


@pytest.mark.parametrize(
    ("family", "owner", "name", "wrong", "reason"),
    [
        ("gemma3", multimodal, "_is_bidirectional", lambda *_: False, "with an image, verification failed"),
        ("llava", MultimodalInputs, "add_to_step", lambda *_: None, "with an image, verification failed"),
        ("qwen2_5_vl", Vision, "positions", lambda _, ids, __: (torch.arange(len(ids)).repeat(3, 1).T, 0), "positions"),
    ],
    ids=["attention", "features", "positions"],
)
def test_a_wrong_assumption_about_images_fails_verification(folder, monkeypatch, family, owner, name, wrong, reason):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises(DeploymentError, match=reason):
        LLM(folder(family), mode="graph", num_threads=1)


def test_images_that_could_not_be_verified_are_refused(folder):
    with LLM(folder("llava"), mode="transformers", max_seq_len=60, num_threads=1) as llm:
        with pytest.raises(RequestError, match=r"text only, because the prompt that verifies .* max_seq_len is 60"):
            answer(llm, {"prompt": "<image>", "multi_modal_data": {"image": RED}})
        assert answer(llm, "Hi").outputs[0].length == 6


def test_without_torchvision_text_is_served_and_an_image_names_the_extra(folder, monkeypatch):
    def load(*_):
        raise ImportError("\nThis processor requires the Torchvision library but it was not found in your environment.")

    monkeypatch.setattr(image_text, "load_processor", load)
    with LLM(folder("llava"), mode="transformers", num_threads=1) as llm:
        with pytest.raises(RequestError, match=r"pip install 'autodeploy\[vision\]'"):
            answer(llm, chat(RED))
        assert answer(llm, "Hi").outputs[0].length == 6


def test_the_factory_is_chosen_from_the_checkpoint(folder, checkpoint, tmp_path):
    def chosen(model, **options):
        return LlmArgs(model=model, **options).create_factory().auto_class.removeprefix("AutoModelFor")

    assert [chosen(x) for x in (checkpoint, folder("llava"), folder("gemma3"))] == [
        "CausalLM",
        *["ImageTextToText"] * 2,
    ]
    assert chosen(folder("gemma3"), model_factory="AutoModelForCausalLM") == "CausalLM"
    bare = shutil.copytree(folder("gemma3"), tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    weights = shutil.copytree(folder("gemma3"), tmp_path / "text") / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(weights).items() if "vision" not in name}, weights)
    assert chosen(bare) == chosen(weights.parent) == "CausalLM"


def test_the_commands_take_images(folder, deployed, tmp_path, capsys, monkeypatch):
    llm, _ = deployed("idefics3")
    make_image(0).save(first := tmp_path / "a.png"), make_image(1).save(second := tmp_path / "b.png")
    (config := tmp_path / "options.yaml").write_text("mode: transformers")
    flags = [str(folder("idefics3")), "--config", str(config), "--max-tokens", "6", "--num-threads", "1"]
    flags += ["--image", str(first), "--image", str(second)]
    prompt = chat(make_image(0), make_image(1), "Alike?")
    expected = answer(llm, prompt, ignore_eos=False)
    text, capture = expected.outputs[0].text, capsys.readouterr
    capture()
    assert main(["generate", *flags, "Alike?", "-o", "-"]) == 0
    record = json.loads(capture().out)
    assert (record["text"], record["prompt_tokens"]) == (text, len(expected.prompt_token_ids))

    prompt["messages"] += [{"role": "assistant", "content": text}, {"role": "user", "content": "Why?"}]
    monkeypatch.setattr("sys.stdin", io.StringIO("Alike?\nWhy?\n/clear\nAlike?\n"))
    assert main(["chat", *flags]) == 0
    assert capture().out == f"{text}\n{answer(llm, prompt, ignore_eos=False).outputs[0].text}\n{text}\n"
    assert main(["generate", "no/model", "Hi", "--image", "no.png"]) == 1
    assert "'no.png') is no existing file" in capture().err


@pytest.mark.parametrize(
    ("prompt", "reason"),
    [
        ({"prompt": "<image><image>compare", "multi_modal_data": {"image": [RED, BLUE]}}, "start and end tokens"),
        (
            chat(RED) | {"mm_processor_kwargs": {"size": {"shortest_edge": 10**7, "longest_edge": 10**7}}},
            "at most 8,192",
        ),
        (chat(RED) | {"prompt_token_ids": [1, 2]}, "would replace 'messages' and their images"),
    ],
)
def test_images_that_cannot_be_placed_or_would_be_lost_or_huge_are_refused_alone(deployed, prompt, reason):
    llm, _ = deployed("qwen2_5_vl")
    good, bad = llm.generate(["hi", prompt], SamplingParams(max_tokens=2), use_tqdm=False, return_errors=True)
    assert good.finished
    assert isinstance(bad, RequestError)
    assert reason in str(bad)


def test_inspect_shows_a_fall_back_that_only_images_cause(folder, capsys, monkeypatch):
    monkeypatch.setattr(Vision, "deepstack_layers", [])
    assert main(["inspect", str(folder("qwen3_vl")), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["mode"], report["takes_images"]) == ("transformers", True)
    assert "deepstack" in report["fallback_reason"]
