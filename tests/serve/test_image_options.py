"""`detail` and `mm_processor_kwargs` over HTTP."""

import base64
import io
from types import SimpleNamespace

import pytest
import transformers
from PIL import Image

from autodeploy import LLM
from autodeploy.errors import InvalidRequestError
from autodeploy.inputs.images import LowDetail, read_images
from autodeploy.inputs.processor_options import check_untrusted_options
from tests.support import server, tiny_vision
from tests.support.tiny_vision import IMAGE, make_image

CHAT = "/v1/chat/completions"
TOKENS_PER_TILE = 9


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny_vision.save(tmp_path_factory.mktemp("idefics3"), "idefics3")
    with LLM(folder, mode="transformers", num_threads=1) as llm, server.thread(llm) as served:
        yield served


def url():
    make_image(0, 600, 400).save(data := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


def chat(*details, **options):
    content = [{"type": "image_url", "image_url": {"url": url(), "detail": detail}} for detail in details]
    return {"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": options}


@pytest.mark.parametrize(
    ("details", "options", "tiles"),
    [
        ([None], {}, 5),
        (["high"], {}, 5),
        (["low"], {}, 1),
        (["low", "low"], {}, 2),
        (["low", "high"], {}, 10),
        (["low"], {"do_image_splitting": True}, 5),
        (["auto"], {"do_image_splitting": False}, 1),
        (["auto"], {"size": {"longest_edge": 144}}, 7),
    ],
)
def test_detail_and_options_decide_the_tiles(served, details, options, tiles):
    body = chat(*details, **options)
    reply = served.http.post(CHAT, json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert reply["prompt_token_ids"].count(IMAGE) == tiles * TOKENS_PER_TILE
    assert served.http.post("/tokenize", json=body).json()["tokens"] == reply["prompt_token_ids"]


def test_the_responses_api_takes_both(served):
    def input_tokens(detail, **options):
        content = [{"type": "input_image", "image_url": url(), "detail": detail}]
        body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 1, "mm_processor_kwargs": options}
        return served.http.post("/v1/responses", json=body).json()["usage"]["input_tokens"]

    assert input_tokens("low") == input_tokens("high", do_image_splitting=False) < input_tokens("high")


@pytest.mark.parametrize(
    ("detail", "options", "reason"),
    [
        ("tiny", {}, "Write one of: auto, low, high, original"),
        ("auto", {"max_image_size": {"longest_edge": 1}}, "it takes: do_image_splitting, size."),
        ("auto", {"do_resize": False}, "takes no 'do_resize'"),
        ("auto", {"image_seq_length": 10**9}, "takes no 'image_seq_length'"),
        ("auto", {"do_image_splitting": "no"}, "true or false"),
        ("auto", {"size": {"longest_edge": 193}}, "at most 192"),
        ("auto", {"size": {"longest_edge": "9999"}}, "positive integer for longest_edge"),
        ("auto", {"size": {"longest_edge": 0}}, "positive integer for longest_edge"),
        ("auto", {"size": {"height": 1, "width": 1}}, "positive integer for longest_edge"),
    ],
)
def test_what_could_make_unbounded_work_is_refused(served, detail, options, reason):
    reply = served.http.post(CHAT, json=chat(detail, **options))
    assert reply.status_code == 400
    assert reason in reply.json()["error"]["message"]


def test_the_pixels_of_a_model_with_dynamic_resolution_can_be_bounded():
    processor = SimpleNamespace(image_processor=transformers.Qwen2VLImageProcessorPil())
    most = processor.image_processor.size["longest_edge"]
    check_untrusted_options(processor, {"min_pixels": 3136, "max_pixels": 2 * most})
    for options in ({"min_pixels": 2 * most + 1}, {"max_pixels": 1e3}, {"patch_size": 1}, {"merge_size": 1}):
        with pytest.raises(InvalidRequestError, match=next(iter(options))):
            check_untrusted_options(processor, options)
    with pytest.raises(InvalidRequestError, match="may be at most"):
        check_untrusted_options(processor, {"min_pixels": 2**20 + 1})


@pytest.mark.parametrize(
    ("size", "expected"), [((2000, 1500), (512, 384)), ((300, 512), (300, 512)), ((10, 2000), (3, 512))]
)
def test_an_image_in_low_detail_fits_512_pixels(size, expected):
    image = Image.new("RGB", size)
    low, full = read_images([LowDetail(image), image], allow_paths=False, max_pixels=10**8)
    assert (low.size, full.size) == (expected, size)
