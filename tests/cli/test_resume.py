"""A batch run that was stopped goes on where it was, and no other run harms its output."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

import autodeploy
from autodeploy import LLM, OptionError
from autodeploy.cli.batch.output import open_output
from autodeploy.cli.main import main
from tests.cli.test_interrupt import command
from tests.support import jobs
from tests.support.full_disk import room_for
from tests.support.server import wait_for

NUM_PROMPTS = 30


@pytest.fixture(scope="module")
def model(checkpoint):
    with LLM(checkpoint) as llm:
        yield llm


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(model, editable_checkpoint, output, tmp_path, monkeypatch, capsys):
    """Runs a command on a model that has started already, and returns what it has printed as errors."""
    prompts = [[9999], *(f"Café {number}" for number in range(1, NUM_PROMPTS))]  # The first one fails.
    (tmp_path / "in.json").write_text(json.dumps(prompts))
    monkeypatch.setattr(autodeploy, "LLM", lambda **_: nullcontext(model))

    def run(*flags, name="generate"):
        length = ["--max-tokens", 4] if name == "generate" else []
        argv = [name, editable_checkpoint, "-i", tmp_path / "in.json", "-o", output, *length, *flags]
        assert main(list(map(str, argv))) == 1
        return capsys.readouterr().err

    return run


def stop_midway(run, output, name="generate"):
    """Leaves an unfinished output, and returns the finished one."""
    run(name=name)
    whole = output.read_bytes()
    with room_for(len(whole) // 2):
        error = run(name=name)
    assert f"Cannot write 'out.jsonl' in {str(output.parent)!r}" in error
    assert output.read_bytes() == whole[: whole.rindex(b"\n", 0, len(whole) // 2) + 1]
    return whole


@pytest.mark.parametrize("name", ["generate", "embed"])
@pytest.mark.parametrize("tail", [b"", b'{"line": 16, "prompt": "Caf\xc3', b"\0\0\0\n"])
def test_the_same_job_does_only_the_rest(run, output, model, name, tail):
    whole = stop_midway(run, output, name)
    num_done = output.read_bytes().count(b"\n")
    output.write_bytes(output.read_bytes() + tail)
    first_id = model.embed_async("a").result().request_id
    run("--max-batch-size", 3, name=name)
    assert output.read_bytes() == whole
    assert model.embed_async("a").result().request_id == first_id + 1 + NUM_PROMPTS - num_done
    assert sorted(path.name for path in output.parent.iterdir()) == ["in.json", "model", "out.jsonl"]


def test_another_job_needs_the_flag_unless_the_output_is_finished(run, output, editable_checkpoint, monkeypatch):
    whole = stop_midway(run, output)
    half = output.read_bytes()
    (output.parent / "other.txt").write_text("Hi")
    (output.parent / "options.yaml").write_text("dtype: bfloat16")
    assert "differs in its input." in run("-i", output.parent / "other.txt")
    for flags in (["--max-tokens", 5], ["--chat"], ["--seed", 1], ["--config", output.parent / "options.yaml"]):
        assert "differs in its options." in run(*flags)
    assert "differs in its model." in run("--tokenizer", "another/name")
    assert "--overwrite" in run(name="embed")
    with monkeypatch.context() as patch:
        patch.setenv("AD_QUANTIZE", "int8")
        assert "differs in its options." in run()
    os.utime(editable_checkpoint / "model.safetensors", (0, 0))
    assert "differs in its model." in run()
    assert output.read_bytes() == half

    assert "1 of 30 prompts failed" in run("--max-tokens", 2, "--overwrite")
    assert {json.loads(line).get("completion_tokens") for line in output.read_bytes().splitlines()} == {None, 2}
    run()
    assert output.read_bytes() == whole


def test_an_output_that_was_edited_is_kept_and_one_that_was_deleted_is_made_again(run, output):
    whole = stop_midway(run, output)
    first, _, *rest = output.read_bytes().splitlines(keepends=True)
    for lines in ([first, *rest], [first, b"broken\n", *rest]):
        output.write_bytes(b"".join(lines))
        assert "its line 2 is not what this job wrote" in run()
        assert output.read_bytes() == b"".join(lines)
    output.unlink()
    run("--num-threads", 1, "--dtype", "float32")
    assert output.read_bytes() == whole


def test_a_failure_of_the_engine_is_not_written_as_a_result(run, output, monkeypatch):
    monkeypatch.setattr(LLM, "failure", RuntimeError())
    assert "outside the vocabulary" in run()
    assert not output.exists()


def test_a_device_is_written_as_a_stream(run):
    assert "1 of 30 prompts failed" in run("-o", os.devnull)
    assert "Cannot write to '/dev/full' (No space left on device)" in run("-o", "/dev/full")


WRITER = """
import sys, time
from autodeploy.cli.batch.output import open_output

def records():
    yield {"line": 1, "text": "a"}
    print("ready")
    time.sleep(900)

with open_output(sys.argv[1], None, {}, [{"line": 1}, {"line": 2}], False) as output:
    output.start({})
    output.write_all(records())
"""


def test_a_second_run_is_refused_until_the_first_is_killed(output):
    arguments = (str(output), None, {}, [{"line": 1}, {"line": 2}])
    with jobs.running(sys.executable, "-c", WRITER, output) as job:
        job.line("ready")
        with pytest.raises(OptionError, match="Another run"), open_output(*arguments, overwrite=True):
            pass
        job.process.kill()
        job.process.wait()
    with open_output(*arguments, overwrite=False) as resumed:
        assert resumed.num_done == 1


@pytest.mark.heavy
def test_the_command_survives_ctrl_c_and_kill(checkpoint, output, tmp_path):
    prompts = tmp_path / "in.csv"
    prompts.write_text("id,prompt\n" + "".join(f"{number},Prompt {number}\n" for number in range(4000)))
    argv = ["generate", checkpoint, "-i", prompts, "--max-tokens", 32, "--temperature", 1, "--seed", 1, "-o"]
    output.touch()
    for ending, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        size = output.stat().st_size
        with command(*argv, output) as job:
            wait_for(lambda size=size: output.stat().st_size > size + 5000, 900)
            job.process.send_signal(ending)
            assert job.status() == status, job.output
        assert Path(f"{output}.unfinished").exists()
    with command(*argv, output) as job:
        assert job.status() == 0, job.output
    assert "results already" in job.output
    assert main([*map(str, argv), str(tmp_path / "whole.jsonl")]) == 0
    assert output.read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
