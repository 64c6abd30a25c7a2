"""SmolVLM, against transformers in float32."""

import base64
import io
import runpy

import pytest
from PIL import Image

from autodeploy import LLM, SamplingParams
from tests.support import server
from tests.support.paths import EXAMPLES
from tests.support.tiny_vision import Reference, chat, make_image

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.mark.heavy
def test_the_example_sees_a_red_circle(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["image.py"])
    example = runpy.run_path(str(EXAMPLES / "image.py"))
    assert "red circle" in capsys.readouterr().out.lower()
    assert (example["llm"].report.mode, example["llm"].report.pytorch_ops) == ("graph", {})


@pytest.mark.heavy
def test_one_and_two_images_give_the_tokens_and_logprobs_of_transformers():
    photo, banner = make_image(0, 640, 480), make_image(1, 900, 220)
    prompts = [chat(photo, "Describe this picture."), chat("How does ", photo, " differ from ", banner, "?")]
    with LLM(SMOL, dtype="float32", mode="graph") as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=24, logprobs=5))
    reference = Reference(SMOL, attention="sdpa")
    for prompt, result in zip(prompts, results, strict=True):
        reference.assert_same(prompt, result)


@pytest.mark.heavy
def test_the_server_tells_the_colour_of_each_image():
    with server.process(SMOL) as served:
        for colour in ("red", "blue"):
            Image.new("RGB", (512, 128), colour).save(file := io.BytesIO(), "PNG")
            url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Which colour?"}]
            request = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 16}
            chunks = served.openai.chat.completions.create(**request, temperature=0, stream=True)
            assert colour in "".join(chunk.choices[0].delta.content or "" for chunk in chunks).lower()
