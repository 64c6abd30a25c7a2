"""A start from a snapshot: it needs no PyTorch, gives the same bits, and never outlives what it was taken of."""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from autodeploy import LLM, CheckpointError, GuidedDecodingParams, OptionError, SamplingParams
from autodeploy.loader import packed_entry, snapshot_entry, snapshot_writer
from autodeploy.store import cache
from autodeploy.utils import resources
from tests.support import tiny

PROMPT = "a b c d a b c d a b"
CHAT = {"messages": [{"role": "user", "content": "Grüß dich"}]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama", torch.bfloat16, hidden_size=96)


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.setattr(packed_entry, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(snapshot_entry, "_EXTENSIBLE_MODULES", ())
    return {"device": "cpu", "cache_dir": str(tmp_path / "cache"), "cache_max_gb": 1, "num_threads": 1}


def is_restored(llm):
    return "snapshot" in llm.report.seconds


def start(model, options, **more):
    """Returns whether the model was restored, and its answer."""
    with LLM(model, **options | more) as llm:
        return is_restored(llm), tiny.generate(llm, PROMPT, max_tokens=6, logprobs=1).outputs[0]


def snapshot_folder(options):
    return next(Path(options["cache_dir"]).glob("*/*/snapshot.json")).parent


def favour_token_7(request_id, logits, token_ids, stream, client_id):
    logits[..., 7] += torch.ones((), requires_grad=True)


def answers(llm):
    """One for each kind of request, alone and then in one batch."""
    kinds = [
        {},
        {"temperature": 0.9, "top_p": 0.8, "seed": 1, "n": 2},
        {"temperature": 0.9, "seed": 2, "n": 1, "best_of": 2},
        {"logprobs": 2, "prompt_logprobs": 0},
        {"temperature": 0.7, "seed": 3, "logprobs": 1, "logprobs_mode": "processed"},
        {"repetition_penalty": 3.0},
        {"min_tokens": 4, "ignore_eos": False},
        {"no_repeat_ngram_size": 1},
        {"bad_token_ids": list(range(128))},
        {"embedding_bias": torch.arange(llm.num_logits) / 30},
        {"logits_processor": favour_token_7, "logprobs": 0},
        {"guided_decoding": GuidedDecodingParams(regex="[xy]{3}"), "ignore_eos": False},
    ]
    params = [SamplingParams(**{"max_tokens": 9, "ignore_eos": True} | kind) for kind in kinds]
    results = [llm.generate(CHAT, each, use_tqdm=False) for each in params]
    results += llm.generate([PROMPT] * len(params), params, use_tqdm=False)
    logits = tiny.generate(llm, PROMPT, max_tokens=2, return_context_logits=True, return_generation_logits=True)
    tensors = [logits.context_logits, logits.outputs[0].generation_logits, llm.embed(PROMPT)]
    return [result.outputs for result in results], [tensor.tolist() for tensor in tensors]


@pytest.mark.parametrize(
    "more", [{"auto_speculation": True}, {"quantize": "int4", "disable_overlap_scheduler": False}], ids=str
)
def test_every_kind_of_request_gets_the_bits_of_the_first_start(model, options, more):
    with LLM(model, **options | more) as first, LLM(model, **options | more) as restored:
        assert (is_restored(first), is_restored(restored)) == (False, True)
        assert answers(restored) == answers(first)
        assert restored.args == first.args
        assert vars(restored.report) == vars(first.report) | {"origin": "cache", "seconds": restored.report.seconds}
        assert restored.factory.model == first.factory.model


@pytest.mark.parametrize("family", ["mamba2", "mixtral"])
def test_states_and_experts_are_restored(tmp_path, options, family):
    sizes = {"num_heads": 4, "head_dim": 36, "n_groups": 1, "state_size": 8} if family == "mamba2" else {}
    model = tiny.save(tmp_path / "model", family, **sizes)
    _, expected = start(model, options)
    assert start(model, options) == (True, expected)


WITHOUT_PYTORCH = """
import json, sys
from fastapi.testclient import TestClient
from autodeploy import LLM, SamplingParams
from autodeploy.serve.app import create_app
from autodeploy.serve.settings import ServerSettings

llm = LLM(sys.argv[1], **json.loads(sys.argv[2]))
with TestClient(create_app(llm, ServerSettings()), "http://localhost") as client:
    client.get("/health_generate").raise_for_status()
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0.9, "seed": 1}
    text = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
llm.get_stats()
imported = [name for name in ("torch", "transformers") if name in sys.modules]
logprob = llm.generate("a", SamplingParams(max_tokens=1, logprobs=0)).outputs[0].cumulative_logprob
runtimes = {line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}
print(json.dumps([text, imported, logprob, len(runtimes)]))
"""


def test_a_server_imports_neither_torch_nor_transformers_until_a_request_needs_them(model, options):
    options |= {"auto_speculation": True}
    with LLM(model, **options) as llm:
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        text = llm.generate(chat, SamplingParams(max_tokens=9, temperature=0.9, seed=1)).outputs[0].text
        logprob = llm.generate("a", SamplingParams(max_tokens=1, logprobs=0)).outputs[0].cumulative_logprob
    command = [sys.executable, "-c", WITHOUT_PYTORCH, model, json.dumps(options)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [text, [], logprob, 1]


def test_a_large_entry_is_written_while_the_model_serves(model, options, monkeypatch):
    may_write = threading.Event()

    def write_packed(folder, matrices, real=packed_entry.write_packed):
        assert may_write.wait(120)
        real(folder, matrices)

    monkeypatch.setattr(cache, "LARGE_BYTES", 0)
    monkeypatch.setattr(packed_entry, "write_packed", write_packed)
    _, expected = start(model, options)
    assert not list(Path(options["cache_dir"]).glob("*/*/packed.bin"))
    may_write.set()
    assert start(model, options) == (True, expected)


def test_other_options_files_or_kernels_do_not_take_it(model, options, tmp_path, monkeypatch):
    model = shutil.copytree(model, tmp_path / "model")
    _, expected = start(model, options)
    assert start(model, options, max_seq_len=99) == (False, expected)
    with LLM(model, **options) as llm:
        assert is_restored(llm)
        llm.save(tmp_path / "artifact")
        (model / "generation_config.json").write_text('{"eos_token_id": 5}')
        with pytest.raises(CheckpointError, match="has changed since it was loaded"):
            llm.save(tmp_path / "other")
    assert start(model, options) == (False, expected)
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    assert start(model, options) == (False, expected)

    assert start(tmp_path / "artifact", options) == (False, expected)
    assert start(tmp_path / "artifact", options) == (True, expected)
    monkeypatch.setenv("AUTODEPLOY_CPU_KERNELS", "baseline")
    assert not start(tmp_path / "artifact", options)[0]


def test_a_program_that_may_have_changed_the_code_does_not_take_it(model, options, monkeypatch):
    from transformers.models.llama import modeling_llama

    _, expected = start(model, options)
    with monkeypatch.context() as patch:
        patch.setattr(snapshot_entry, "_EXTENSIBLE_MODULES", ("autodeploy.factories",))
        assert start(model, options) == (False, expected)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    restored, output = start(model, options)
    assert not restored
    assert output != expected


def test_a_bad_snapshot_is_taken_again(model, options, caplog):
    _, expected = start(model, options)

    def reverse_but_keep_the_time(file):
        status = file.stat()
        file.write_bytes(file.read_bytes()[::-1])
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    for name in ("snapshot.json", "packed.bin", "tokenizer.json"):  # Only the probe can tell for the second.
        reverse_but_keep_the_time(snapshot_folder(options) / name)
        caplog.clear()
        assert start(model, options) == (False, expected)
        assert "is taken again" in caplog.text
        assert start(model, options) == (True, expected)

    snapshot_folder(options).chmod(0o775)  # Others could have written these instructions.
    assert start(model, options) == (False, expected)


def test_it_repeats_what_the_first_start_said_of_the_options(model, options, caplog):
    caplog.set_level("INFO", "autodeploy")
    for expected in (False, True):
        caplog.clear()
        assert start(model, options, attn_backend="triton")[0] == expected
        assert caplog.text.count("attn_backend tunes a GPU") == 1


def test_a_failure_to_take_it_does_not_stop_the_start(model, options, monkeypatch, caplog):
    monkeypatch.setattr(snapshot_writer, "take_snapshot", lambda program: 1 / 0)
    assert start(model, options)[1].token_ids
    assert "No snapshot of" in caplog.text


def test_late_loads_use_the_folder_that_it_started_from(model, options, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(model)
    start(link, options)
    with LLM(link, **options) as llm:
        assert is_restored(llm)
        link.unlink()
        assert llm.tokenizer("a")["input_ids"] == tiny.tokenizer()("a")["input_ids"]


def test_the_kv_cache_is_fitted_to_the_memory_of_each_start(model, options, monkeypatch, caplog):
    def sizes(free_bytes, **more):
        monkeypatch.setattr(resources, "available_memory", lambda: free_bytes)
        with LLM(model, **options | more) as llm:
            tiny.generate(llm, tiny.prompts(llm.args.max_seq_len - 2)[0], max_tokens=2)
            return is_restored(llm), llm.report.kv_cache_tokens, llm.args.max_seq_len

    with LLM(model, **options) as llm:
        weight_bytes = llm.report.memory["weights"]
        token_bytes = llm.report.memory["kv_cache"] // llm.report.kv_cache_tokens
    little = weight_bytes + 2 * 130 * token_bytes  # The cache takes half of what the weights leave.
    assert sizes(little) == (True, 128, 128)
    assert "max_seq_len is lowered from 400" in caplog.text

    assert sizes(2**30, max_seq_len=300)[2] == 300
    with pytest.raises(OptionError, match="max_seq_len=300 exceeds the KV cache"):
        sizes(little, max_seq_len=300)

    assert sizes(2 * little, max_batch_size=3)[1] < 1248
    assert sizes(2 * little, max_batch_size=3)[0]  # Although the matrices take less than the first start had planned.
    assert sizes(2**30, max_batch_size=3) == (False, 1248, 400)
    assert sizes(2**30, max_batch_size=3) == (True, 1248, 400)


def test_a_snapshot_keeps_the_sampling_defaults(model, options, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5}')
    for is_warm in (False, True):
        with LLM(folder, generation_config="auto", gpu_memory_utilization=0.5, **options) as llm:
            assert (is_restored(llm), llm.sampling_defaults) == (is_warm, {"temperature": 0.5})
