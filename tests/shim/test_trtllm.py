"""TensorRT-LLM's own Python code over our LLM: the installed package, or the copy in AUTODEPLOY_TRTLLM_SOURCE."""

import json
import os
import shutil
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest

from autodeploy.shim.trtllm import upstream
from tests.scripts.trtllm_source import VARIABLE
from tests.support import jobs, server, tiny
from tests.support.paths import SCRIPTS

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not os.environ.get(VARIABLE) and not upstream.is_installed(), reason=f"It needs {VARIABLE}."),
]

RUN = SCRIPTS / "trtllm_source.py"
OURS = ["autodeploy", "trtllm-serve"]
THEIRS = ["tensorrt_llm.commands.serve"]
BENCH = ["tensorrt_llm.commands.bench"]
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def plugin_folder():
    return jobs.succeeds(sys.executable, "-m", "autodeploy.shim.trtllm").strip()


@pytest.fixture(scope="module", params=["with AutoDeploy", "without"])
def release(request, tmp_path_factory):
    """The variables that select it. The second is made from the first, by removing the package and its name."""
    if request.param == "with AutoDeploy":
        return {}
    source = source_folder()
    copy = tmp_path_factory.mktemp("dropped")
    shutil.copytree(source / "tensorrt_llm", copy / "tensorrt_llm", ignore=shutil.ignore_patterns("auto_deploy"))
    for name in ("site", "triton_kernels"):
        (copy / name).symlink_to(source / name)
    for path in (copy / "tensorrt_llm").rglob("*.py"):
        code = path.read_bytes()
        if b"_autodeploy" in code:
            path.write_bytes(code.replace(b"_autodeploy", b"_removed"))
    return {VARIABLE: str(copy)}


def source_folder():
    return Path(os.environ.get(VARIABLE) or pytest.skip("It needs a copy of the source.")).resolve()


@contextmanager
def serving(command, checkpoint, *flags, start=(sys.executable, RUN), **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:  # Their server cannot choose a port.
        port = probe.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", port, "--gpus_per_node", 1, "--max_batch_size", 8]
    with (
        jobs.running(*start, *command, checkpoint, *address, *flags, **variables) as job,
        server.Served(f"http://127.0.0.1:{port}", job=job) as served,
    ):

        def is_up():
            with suppress(httpx.ConnectError):
                return served.http.get("/health").status_code == 200

        while "Application startup complete" not in job.line(""):  # Under mpirun, the line starts with a colour.
            pass
        server.wait_for(is_up)
        assert served.http.get("/v1/models").json()["data"][0]["owned_by"] == "tensorrt_llm"
        yield served


def greedy(reference, token_ids, count):
    """The tokens that transformers chooses, and the logprobs of each step."""
    chosen = []
    rows = []
    for _ in range(count):
        rows.append(tiny.logits_of(reference, token_ids + chosen)[-1].log_softmax(-1))
        chosen.append(int(rows[-1].argmax()))
    return chosen, rows


def assert_streams_a_chat(served, reference):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    options = {"max_tokens": 12, "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = served.openai.chat.completions.create(model="m", messages=CHAT, stream=True, **options)
    assert len(chunks) > 3
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == tokenizer.decode(greedy(reference, prompt, 12)[0], skip_special_tokens=True)
    assert (chunks[-1].choices[0].finish_reason, last.usage.prompt_tokens) == ("length", len(prompt))


def test_their_server_answers_through_our_llm(checkpoint, reference, tmp_path):
    (tmp_path / "a.yaml").write_text(
        "return_perf_metrics: true\nnum_postprocess_workers: 2\nguided_decoding_backend: xgrammar\n"
        "perf_metrics_max_requests: 9\n"
        "kv_cache_config: {tokens_per_block: 64}\ntransforms: {multi_stream_moe: {enabled: true}}"
    )
    with serving(OURS, checkpoint, "--backend", "_autodeploy", "--config", tmp_path / "a.yaml") as served:
        assert "transforms.multi_stream_moe" in served.job.output
        assert_streams_a_chat(served, reference)
        tokenizer = tiny.tokenizer()
        client = served.openai

        chosen, rows = greedy(reference, tokenizer.encode("one"), 5)
        request = {"model": "m", "prompt": "one", "max_tokens": 5, "temperature": 0, "logprobs": 1}
        (choice,) = client.completions.create(**request).choices
        assert choice.text == tokenizer.decode(chosen)
        assert choice.logprobs.token_logprobs == pytest.approx([float(row.max()) for row in rows], abs=1e-3)
        streamed = [chunk.choices[0].logprobs for chunk in client.completions.create(**request, stream=True)]
        assert [value for part in streamed for value in part.token_logprobs] == choice.logprobs.token_logprobs

        def chat(**options):
            return client.chat.completions.create(model="m", messages=CHAT, **{"max_tokens": 4} | options).choices

        _, (row,) = greedy(reference, tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"], 1)
        top = chat(temperature=0, logprobs=True, top_logprobs=3)[0].logprobs.content[0].top_logprobs
        assert sorted(entry.logprob for entry in top) == pytest.approx(sorted(row.topk(3).values.tolist()), abs=1e-3)
        letter = tokenizer.convert_tokens_to_ids("x")
        assert [choice.message.content for choice in chat(n=2, logit_bias={letter: 100})] == ["xxxx"] * 2
        assert chat(response_format={"type": "regex", "regex": "ab|cd"})[0].message.content in ("ab", "cd")
        wrapped = {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": {"enum": [71]}}}
        assert chat(response_format=wrapped)[0].message.content == "71"
        tag = {"type": "structural_tag", "format": {"type": "tag", "begin": "a", "content": wrapped, "end": "b"}}
        assert chat(response_format=tag)[0].message.content == "a71b"
        assert chat(extra_headers={"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"})
        with pytest.raises(openai.BadRequestError, match="max_seq_len=400"):
            client.completions.create(model="m", prompt="x" * 500)

        request = {"model": "m", "input": "Hi", "max_output_tokens": 4, "temperature": 0}
        text = chat(temperature=0)[0].message.content
        assert client.responses.create(**request).output_text == text
        events = list(client.responses.create(**request, stream=True))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
        assert events[-1].response.output_text == text

        assert served.http.get("/perf_metrics").json() == []
        assert served.http.get("/health_generate").status_code == 200
        assert served.http.post("/kv_cache_events").json() == []
        assert served.http.get("/metrics").json()[0]["kvCacheStats"]["tokensPerBlock"] == 64
        metrics = served.http.get("/prometheus/metrics").text
        assert 'finished_reason="length"' in metrics
        assert "trtllm_time_to_first_token_seconds_count{" in metrics


@pytest.mark.parametrize("way", ["our command", "their command"])
def test_each_way_in(way, release, checkpoint, reference, plugin_folder):
    command, flags = (OURS, []) if way == "our command" else (THEIRS, ["--custom_module_dirs", plugin_folder])
    with serving([*command, "serve"], checkpoint, *flags, **release) as served:
        assert_streams_a_chat(served, reference)


def test_a_script_of_theirs(release, checkpoint):
    assert "The script has passed." in jobs.succeeds(
        sys.executable, RUN, "tests.scripts.trtllm_script", checkpoint, **release
    )


def test_their_bench(release, checkpoint, reference, plugin_folder, tmp_path):
    prompts = tiny.prompts(5, 9, 7)
    lines = [json.dumps({"task_id": at, "input_ids": ids, "output_tokens": 3 + at}) for at, ids in enumerate(prompts)]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    flags = ["--dataset", tmp_path / "data.jsonl", "--max_batch_size", 4, "--max_num_tokens", 64, "--streaming"]
    flags += ["--custom_module_dirs", plugin_folder, "--output_json", tmp_path / "out.json"]
    flags += [] if release else ["--backend", "_autodeploy"]
    model = ["--model", checkpoint, "--model_path", checkpoint, "--workspace", tmp_path]
    assert "Token Throughput" in jobs.succeeds(sys.executable, RUN, *BENCH, *model, "throughput", *flags, **release)
    expected = [tiny.tokenizer().decode(greedy(reference, ids, 3 + at)[0]) for at, ids in enumerate(prompts)]
    assert list(json.loads((tmp_path / "out.json").read_text()).values()) == expected


@pytest.mark.parametrize("through_their_launcher", [False, True])
def test_two_ranks_under_mpirun(through_their_launcher, checkpoint, reference, tmp_path):
    *mpirun, python = jobs.launcher("openmpi", 2)
    # Their script runs `python3 -m MODULE`.
    (tmp_path / "python3").write_text('#!/bin/sh\n[ "$1" = -m ] && shift && set -- "$RUN" "$@"\nexec "$PYTHON" "$@"')
    (tmp_path / "python3").chmod(0o755)
    script = ["bash", source_folder() / "tensorrt_llm/llmapi/trtllm-llmapi-launch"] if through_their_launcher else []
    path = ["env", f"PATH={tmp_path}{os.pathsep}{os.environ['PATH']}"]  # mpirun would put its own folder first.
    start = [*mpirun, *path, *script, python, RUN]
    with serving(OURS, checkpoint, start=start, RUN=str(RUN), PYTHON=python) as served:
        assert_streams_a_chat(served, reference)
        commands = [" ".join(process.cmdline()) for process in served.job.processes()]
        assert sum("autodeploy.executor.rank_main" in command for command in commands) == through_their_launcher
        assert "ranks idle" not in served.job.output
