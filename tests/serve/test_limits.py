"""The limits on a request's body and on its reply."""

import json
import random
import re
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
import pytest

from autodeploy import LLM
from autodeploy.serve import body as body_module
from autodeploy.serve import json_response, limits
from autodeploy.serve.body import parse_body
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import Encoded
from autodeploy.serve.protocol import RequestBody
from autodeploy.serve.settings import ServerSettings
from tests.support import server, tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
AS_JSON = {"Content-Type": "application/json"}
SHORT = {"prompt": "a", "max_tokens": 1}
MAX_VALUES = ServerSettings().max_body_values


@pytest.fixture(scope="module")
def served(checkpoint):
    with (
        LLM(checkpoint, num_threads=1, mode="transformers") as llm,
        server.thread(llm, max_body_values=5000, max_reply_logprobs=1200, allow_weight_updates=True) as served,
    ):
        yield served


def random_json(generator, depth):
    """A value with no empty list or dict, and how many values it has. Its strings are full of JSON's own signs."""
    text = "".join(generator.choices('\\"[]{},:é', k=generator.randrange(12)))
    if not depth:
        return generator.choice([text, 1.5, None]), 1
    items, counts = zip(*(random_json(generator, depth - 1) for _ in range(generator.randint(1, 3))), strict=True)
    as_dict = {f"{number}{text}": item for number, item in enumerate(items)}
    return generator.choice([(list(items), 1 + sum(counts)), (as_dict, 1 + sum(counts) + len(items))])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_and_depth_are_counted_exactly_outside_of_strings(monkeypatch, encoding):
    generator = random.Random(0)
    for slice_length in range(1, 60):
        monkeypatch.setattr(body_module, "_SLICE", slice_length)
        value, count = random_json(generator, 3)
        data = json.dumps({"user": value}, ensure_ascii=False).encode(encoding)
        monkeypatch.setattr(body_module, "MAX_DEPTH", 4)
        assert parse_body(data, RequestBody, ServerSettings(max_body_values=count + 2)).model_extra == {"user": value}
        with pytest.raises(ApiError, match="JSON values"):
            parse_body(data, RequestBody, ServerSettings(max_body_values=count + 1))
        monkeypatch.setattr(body_module, "MAX_DEPTH", 3)
        with pytest.raises(ApiError, match="levels deep"):
            parse_body(data, RequestBody, ServerSettings(max_body_values=count + 2))


def test_a_reply_in_parts_is_the_same_json_and_shares_what_it_repeats(monkeypatch):
    monkeypatch.setattr(json_response, "PART_LENGTH", 16)
    monkeypatch.setattr(json_response, "_SLICE", 2)
    generator = random.Random(0)
    for depth in [*range(8)] * 5:
        value = [None, random_json(generator, depth)[0], [], {}, [{}, 1, 2], "a long text that is one part"]
        shared = Encoded.of(value)
        whole = Encoded.of({"a": [shared, shared.extended([1, 2, 3]), shared.extended([])]})
        assert json.loads("".join(whole.parts)) == {"a": [value, [*value, 1, 2, 3], value]}
        assert sum(part is shared.parts[-2] for part in whole.parts) == 3


def test_every_route_limits_its_body_before_it_parses_it(served):
    paths = served.http.get("/openapi.json").json()["paths"]
    posts = [path for path, methods in paths.items() if "requestBody" in methods.get("post", {})]
    posts.remove("/update_weights")  # Its body is a safetensors file.
    assert {CHAT, COMPLETIONS, EMBEDDINGS} < set(posts)
    for path in posts:
        for content, cause in [
            (b'{"a": [%s' % (b"0," * 5000), "--max_body_values"),
            (b'{"a": [%s' % (b"{}, " * 50_000), "--max_body_values"),
            (b'{"a": %s' % (b"[" * 200), "200 levels deep"),
            (b'{"a": %s}' % (b"9" * 401), "400 digits"),
            (json.dumps(dict.fromkeys(range(257))), "at most 256"),
        ]:
            response = served.http.post(path, content=content, headers=AS_JSON)
            assert response.status_code == 400, path
            if not path.startswith("/v1/messages"):  # Anthropic's errors have another shape.
                server.checked_error(response.json(), 400)
            assert cause in response.json()["error"]["message"], path


def test_a_large_body_is_validated_in_a_thread(served, monkeypatch):
    threads = []

    def spying(*arguments):
        threads.append(threading.current_thread().name)
        return parse_body(*arguments)

    monkeypatch.setattr(body_module, "parse_body", spying)
    for length in (1, 100_000, 2_000_000):
        served.post(COMPLETIONS, **SHORT, user="a" * length)
    assert [name.startswith("autodeploy-") for name in threads] == [False, True, True]
    assert served.post(COMPLETIONS, 400, **SHORT, user="a" * 100_000, n="x")["param"] == "n"


@pytest.mark.parametrize(
    ("name", "limit", "make"),
    [
        ("stop", limits.MAX_STOPS, lambda count: ["a"] * count),
        ("stop", limits.MAX_STOP_LENGTH, lambda count: "a" * count),
        ("stop_token_ids", limits.MAX_STOP_TOKEN_IDS, lambda count: [1] * count),
        ("cache_salt", limits.MAX_NAME_LENGTH, lambda count: "a" * count),
        ("model", limits.MAX_NAME_LENGTH, lambda count: "a" * count),
    ],
)
def test_a_field_is_taken_up_to_its_limit(served, name, limit, make):
    served.post(COMPLETIONS, **SHORT, **{name: make(limit)})
    error = served.post(COMPLETIONS, 400, **SHORT, **{name: make(limit + 1)})
    assert error["param"] == name
    assert f"at most {limit}" in error["message"].replace(",", "")


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[2] / "docs/serving/server.md").read_text()
    table = page.partition("## Limits")[2].split("\n\n")[1]
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", table)}
    assert [name for name, value in vars(limits).items() if name.startswith("MAX_") and value not in stated] == []


def test_a_length_is_checked_before_the_items(served):
    assert "at most 1,024" in served.post(COMPLETIONS, 400, **SHORT, stop_token_ids=["bad"] * 1025)["message"]
    assert "at most 2,048" in served.post(COMPLETIONS, 400, prompt=[None] * 2049)["message"]


def test_stops_times_prompts_are_limited(served):
    body = {"max_tokens": 1, "stop": ["a" * 256] * 62, "stop_token_ids": [1] * 512}
    served.post(COMPLETIONS, prompt=["a"] * 8, **body)
    assert "131,072" in served.post(COMPLETIONS, 400, prompt=["a"] * 9, **body)["message"]


def test_the_logprobs_of_a_reply_are_limited(served):
    body = {"prompt": [[1] * 9] * 2, "n": 3, "logprobs": 19, "ignore_eos": True}  # 120 logprobs for each position.
    for most, others in [(10, {}), (1, {"echo": True}), (1, {"prompt_logprobs": 19})]:
        served.post(COMPLETIONS, **body, **others, max_tokens=most)
        assert "--max_reply_logprobs" in served.post(COMPLETIONS, 400, **body, **others, max_tokens=most + 1)["message"]
        choices = served.post(COMPLETIONS, **body, **others, return_token_ids=True)["choices"]
        assert {(len(choice["token_ids"]), choice["finish_reason"]) for choice in choices} == {(most, "length")}
    served.post(COMPLETIONS, 400, **body, min_tokens=11)
    served.post(COMPLETIONS, 400, prompt=[1] * 61, prompt_logprobs=19)
    served.post(CHAT, 400, messages=[{"role": "user", "content": "a"}], logprobs=True, top_logprobs=19, max_tokens=61)


def cap(process, cpu_seconds):
    """From now on, the kernel lets the process take only so much more CPU time, and 1 GiB more of memory."""
    caps = {
        resource.RLIMIT_CPU: int(sum(process.cpu_times()[:2])) + cpu_seconds + 1,
        resource.RLIMIT_DATA: process.memory_info().data + 2**30,
    }
    for kind, soft_limit in caps.items():
        process.rlimit(kind, (soft_limit, process.rlimit(kind)[1]))


def large_requests():
    """Yields a path, a body, its status, and the CPU seconds that are plenty for it."""
    message = {"role": "user", "content": "a"}
    cut = {"max_tokens": 1, "truncate_prompt_tokens": 9}
    yield CHAT, {"messages": [message] * 1_000_000}, 400, 2
    yield CHAT, {"messages": [message] * 1_200_000}, 413, 2
    yield CHAT, {"messages": [message] * (limits.MAX_MESSAGES + 1)}, 400, 2
    yield CHAT, {"messages": [message] * limits.MAX_MESSAGES} | cut, 200, 10
    yield CHAT, {"messages": [message], "documents": [dict.fromkeys(range(500_000), 0)]}, 400, 3
    in_parts = message | {"content": [{"type": "text", "text": "a"}] * limits.MAX_PARTS}
    yield CHAT, {"messages": [in_parts] * (limits.MAX_TOTAL_PARTS // limits.MAX_PARTS)} | cut, 200, 10
    yield CHAT, {"messages": [in_parts] * 100} | cut, 400, 3
    yield "/v1/responses", {"input": [message] * 300_000}, 400, 3
    for value in (0, 0.5, "", [], {}):
        yield COMPLETIONS, SHORT | {"user": [value] * MAX_VALUES}, 400, 2
        yield COMPLETIONS, SHORT | {"user": [value] * (MAX_VALUES // 2 - 9)}, 200, 4
    yield COMPLETIONS, SHORT | {"user": dict.fromkeys(range(MAX_VALUES // 2 - 9))}, 200, 5
    yield COMPLETIONS, SHORT | dict.fromkeys(map(str, range(MAX_VALUES // 2 - 9))), 400, 5
    yield COMPLETIONS, SHORT | {"user": [10**399] * 80_000}, 200, 4
    yield COMPLETIONS, SHORT | {"user": [10**4000] * 8000}, 400, 2
    yield COMPLETIONS, SHORT | {"user": '\\",[' * 5_000_000}, 200, 4
    yield COMPLETIONS, {"prompt": [1] * (MAX_VALUES - 9)} | cut, 200, 5
    yield COMPLETIONS, {"prompt": [1] * (MAX_VALUES - 9) + ["a"]} | cut, 400, 5
    yield COMPLETIONS, {"prompt": "a b " * 8_000_000} | cut, 200, 10
    yield COMPLETIONS, {"prompt": ["a"] * 100, "stop_token_ids": [1] * 200_000}, 400, 2
    yield COMPLETIONS, {"prompt": ["a"] * 128, "stop_token_ids": [1] * 1024, "n": 8, "max_tokens": 4}, 200, 15
    yield COMPLETIONS, {"prompt": ["a"] * 1024, "stop": [f"{n:02}" for n in range(64)], "max_tokens": 4}, 200, 30
    yield COMPLETIONS, SHORT | {"logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES + 1), 1)}, 400, 3
    yield COMPLETIONS, SHORT | {"logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES), "bad")}, 400, 3
    yield COMPLETIONS, SHORT | {"logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES), 1)}, 400, 3  # Bad ids.
    yield COMPLETIONS, {"prompt": ["a"] * 1024, "logit_bias": dict.fromkeys(range(tiny.VOCAB), 1)} | cut, 200, 15
    scoring = {"echo": True, "logprobs": 20, "max_tokens": 1, "n": 128}
    yield COMPLETIONS, {"prompt": [[1] * 389] * 4} | scoring, 200, 6
    yield COMPLETIONS, {"prompt": [[1] * 390] * 4} | scoring, 400, 2
    yield EMBEDDINGS, {"input": ["a"] * limits.MAX_PROMPTS}, 200, 15
    yield EMBEDDINGS, {"input": ["a"] * (MAX_VALUES - 9)}, 400, 3
    yield "/detokenize", {"tokens": [1] * (MAX_VALUES - 9)}, 200, 10


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="It sets the limits of another process.")
def test_each_limit_under_a_cap_on_memory_and_time(checkpoint):
    with server.process(checkpoint, "--set", "num_threads=1") as served, ThreadPoolExecutor(1) as pool:
        process = psutil.Process(served.job.process.pid)
        for path, body, status, cpu_seconds in large_requests():
            content = json.dumps(body, separators=(",", ":"))
            cap(process, cpu_seconds)
            reply = pool.submit(served.http.post, path, content=content, headers=AS_JSON)
            while wait([reply], timeout=0.2).not_done:
                assert served.http.get("/health").status_code == 200
            assert reply.result().status_code == status, content[:100]
        served.post(COMPLETIONS, **SHORT)
