"""The page at /, in headless Chromium."""

import base64
import io
import re
import shutil
import threading

import pytest

from autodeploy import LLM
from tests.support import server, tiny, tiny_vision

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")]
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="document.title=1"><b>é</b> &amp;\n<script>1</script>'


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=[*FLAGS, no_names])
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test if a script fails, or if the page needs anything that its policy forbids."""
    page = browser.new_page()
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
    yield page
    page.close()
    assert not problems


@pytest.fixture(scope="module")
def llm(checkpoint):
    with LLM(checkpoint, disable_overlap_scheduler=True) as llm:
        yield llm


def send(page, text):
    """Gives the messages that were sent."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/v1/chat/completions") as request:
        page.get_by_label("Message").press("Enter")
    return request.value.post_data_json["messages"]


def answer(page):
    return page.locator(".assistant[aria-busy=false]").last


def test_a_chat_keeps_its_history_and_all_text_stays_text(page, llm):
    with server.thread(llm, served_model_name="<i>tiny</i>") as served, server.saying(llm, MARKUP):
        assert "default-src 'none'" in page.goto(served.url).headers["content-security-policy"]
        expect(page.get_by_role("heading", level=1)).to_have_text("<i>tiny</i>")
        expect(page.locator("dt:text-is('verified') + dd")).to_contain_text("yes, largest logprob error")
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.get_by_text("Add image")).to_be_hidden()
        send(page, "<u>Hi</u>")
        stats = rf"^\d+\.\d tokens/s · {len(MARKUP.encode()) + 1} tokens · first after \d+ ms$"
        expect(answer(page).locator(".stats")).to_have_text(re.compile(stats))
        assert page.locator(".text").all_text_contents() == ["<u>Hi</u>", MARKUP]
        assert not page.locator(".text *").count()

        page.get_by_label("System prompt").fill("Be brief.")
        page.get_by_label("Max tokens").fill("4")
        assert [message["content"] for message in send(page, "More")] == ["Be brief.", "<u>Hi</u>", MARKUP, "More"]
        # With suffix drafts these tokens may come in one chunk, which has no rate.
        expect(answer(page)).to_contain_text(re.compile("^Reasoning<img(.* )?4 tokens .* cut at the token limit$"))
        page.get_by_text("New chat").click()
        assert [message["content"] for message in send(page, "Anew")] == ["Be brief.", "Anew"]
        expect(answer(page)).to_be_visible()


def test_text_shows_as_it_comes_and_stop_ends_the_work(page, llm):
    say = tiny.script(llm.tokenizer.encode("abcdefgh" * 30)[1:])
    steps = []
    go_on = threading.Event()

    def pausing(*arguments):
        steps.append(say(*arguments))
        if len(steps) > 5:
            go_on.wait()

    with server.thread(llm) as served, server.steered(llm, lambda: pausing):
        try:
            page.goto(served.url)
            send(page, "Hi")
            expect(page.locator("[aria-busy=true] .text")).to_contain_text("abc")
            page.get_by_role("button", name="Stop").click()
            expect(answer(page)).to_contain_text("stopped")
            server.wait_for(lambda: served.server.config.app.state.service.num_open == 0)
        finally:
            go_on.set()
        expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_reasoning_stands_apart(page, llm):
    settings = {"chat_template": "{# <think></think> #}" + tiny.TEMPLATE, "reasoning_parser": "qwen3"}
    with server.thread(llm, **settings) as served, server.saying(llm, "<think><b>Hm</b></think>Yes"):
        page.goto(served.url)
        send(page, "Well?")
        expect(answer(page).locator(".text")).to_have_text("Yes")
        expect(page.get_by_text("<b>Hm</b>")).to_be_visible()


def test_errors_are_shown(page, llm):
    with server.thread(llm) as served:
        page.goto(served.url)
        send(page, "long " * 100)
        expect(page.get_by_role("alert")).to_contain_text("max_seq_len")
        expect(page.get_by_label("Message")).to_have_value("long " * 100)
        with server.saying(llm, "Yes"):
            assert len(send(page, "Short")) == 1
            expect(answer(page)).to_contain_text("Yes")
        expect(page.get_by_role("alert")).to_be_hidden()
    send(page, "Still there?")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")


def test_the_report_and_the_chat_need_the_key(page, llm):
    with server.thread(llm, api_key="sesame") as served, server.saying(llm, "Welcome"):
        page.goto(served.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("wrong")
        page.get_by_text("Connect").click()
        expect(page.get_by_role("alert")).to_contain_text("does not accept")
        assert not page.locator("dd").count()
        page.get_by_label("API key").fill("sesame")
        page.get_by_text("Connect").click()
        send(page, "Hi")
        expect(answer(page)).to_contain_text("Welcome")
        expect(page.locator("dd").first).to_be_visible()


def test_an_uploaded_image_reaches_the_model(page, tmp_path):
    files = []
    for seed in range(2):
        tiny_vision.make_image(seed).save(data := io.BytesIO(), "PNG")
        files.append({"name": f"{seed}.png", "mimeType": "image/png", "buffer": data.getvalue()})
    with LLM(tiny_vision.save(tmp_path, "llava")) as llm, server.thread(llm) as served:
        page.goto(served.url)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Max tokens").fill("12")
        with page.expect_file_chooser() as chooser:
            page.get_by_text("Add image").click()
        chooser.value.set_files(files)
        page.get_by_title("Remove 0.png").click()
        expect(page.get_by_alt_text("1.png")).to_have_js_property("naturalWidth", 60)
        (message,) = send(page, "What?")
        assert base64.b64decode(message["content"][0]["image_url"]["url"].partition(",")[2]) == files[1]["buffer"]
        expected = tiny.generate(llm, tiny_vision.chat(files[1]["buffer"], "What?"), max_tokens=12, ignore_eos=False)
        assert answer(page).locator(".text").text_content() == expected.outputs[0].text != ""
        expect(page.locator(".user img")).to_be_visible()


def test_with_several_models_the_page_offers_each(page, checkpoint, tmp_path):
    (tmp_path / "models.yaml").write_text(f"models: {{second: {checkpoint}}}")
    with server.process(checkpoint, "--host", "127.0.0.1", "--models", tmp_path / "models.yaml") as served:
        page.goto(served.url)
        expect(page.get_by_role("heading", level=1)).to_have_text(checkpoint.name)
        page.get_by_label("Model").select_option("second")
        expect(page.get_by_role("heading", level=1)).to_have_text("second")
        page.get_by_label("Max tokens").fill("2")
        page.get_by_label("Message").fill("Hello")
        with page.expect_response("**/v1/chat/completions") as response:
            page.get_by_label("Message").press("Enter")
        assert response.value.ok
        assert response.value.request.post_data_json["model"] == "second"
