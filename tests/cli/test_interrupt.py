"""Ctrl-C ends a command with the status 130, no traceback and no process left, wherever it strikes."""

import json
import os
import pty
import signal
import sys
import time

import psutil
import pytest

from tests.support import jobs
from tests.support.server import wait_for

# Tests that run in the background ignore the signal, and so would the commands that they start.
START = "import signal, sys, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
MAIN = "\nfrom autodeploy.cli.main import main\nsys.exit(main())"
# In place of a command, `work` runs. It says when it is ready for the signal.
STAND_IN = """
import atexit, importlib, logging
from autodeploy.cli import commands, interrupt
from autodeploy.errors import DeploymentError

def wait():
    print("ready", flush=True)
    while True:
        time.sleep(0.01)

class Finalized:
    def __del__(self):
        wait()

class Module:
    def find_spec(self, *args):
        try:
            wait()
        finally:
            print("An extension module would abort here.")

def caught(then):
    try:
        wait()
    except KeyboardInterrupt:
        then()

def fail(kind):
    logging.warning("It falls back.")
    raise kind("Tracing failed.")

def swallow():
    interrupt._CLEANUP_SECONDS = 1
    caught(wait)

commands.run = lambda argv: {}
"""
PLACES = {
    "plain code": "wait()",
    "an import": "sys.meta_path.insert(0, Module()) or importlib.import_module('slow')",
    "a finalizer": "[bool(Finalized()), time.sleep(900)]",
    "a library that wraps it": "caught(lambda: fail(RuntimeError))",
    "a stage that explains it": "caught(lambda: fail(DeploymentError))",
    "a library that swallows it": "swallow()",
    "an exit handler": "atexit.register(wait) and 0",
}


def command(*argv, before=""):
    return jobs.running(sys.executable, "-c", START + before + MAIN, *argv)


def interrupted(job):
    """What it has printed since the last line that was read."""
    earlier = len(job.output)
    job.process.send_signal(signal.SIGINT)
    assert job.status() == 130, job.output
    assert "Traceback" not in job.output
    return job.output[earlier:]


@pytest.mark.parametrize("place", PLACES)
def test_wherever_it_strikes_the_command_ends_in_silence(place):
    with command(before=STAND_IN.format(PLACES[place])) as job:
        job.line("ready")
        assert interrupted(job).strip() in ("", "ready")


def test_exit_handlers_still_run():
    with command(before=STAND_IN.format("[atexit.register(print, 'handled'), wait()]")) as job:
        job.line("ready")
        assert interrupted(job).strip() == "handled"


def test_the_command_cleans_up_unless_a_second_one_comes():
    with command(before=STAND_IN.format("caught(lambda: [print('cleaning'), signal.alarm(0), wait()])")) as job:
        job.line("ready")
        job.process.send_signal(signal.SIGINT)
        job.line("cleaning")
        interrupted(job)


@pytest.mark.heavy
@pytest.mark.parametrize("flags", [[], ["--world-size", 2]], ids=["alone", "two ranks"])
def test_a_batch_run_keeps_the_results_that_it_has_written(checkpoint, tmp_path, flags):
    (prompts := tmp_path / "in.txt").write_text("".join(f"Prompt {number}\n" for number in range(100_000)))
    with command("generate", checkpoint, "-i", prompts, "-o", output := tmp_path / "out.jsonl", *flags) as job:
        written = wait_for(lambda: output.exists() and output.read_bytes(), 900)
        assert not interrupted(job).strip()
    records = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert output.read_bytes().startswith(written)
    assert [record["line"] for record in records if "text" in record] == list(range(1, len(records) + 1))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("argv", "function"),
    [
        (["generate", "Hi"], "autodeploy.graph.export.capture.capture"),
        (["serve", "--port", 0], "autodeploy.graph.probe.run_steps"),
        (["build", "-o", "{}/artifact"], "autodeploy.loader.saving.write_weights"),
        (["inspect", "--world-size", 2], "autodeploy.graph.probe.run_reference"),
    ],
    ids=["capture", "verification", "saving", "with ranks"],
)
def test_a_start_that_is_interrupted_leaves_nothing(checkpoint, tmp_path, argv, function):
    pause = f"import {function.rpartition('.')[0]}\n{function} = lambda *_: [print('ready'), time.sleep(900)]"
    with command(argv[0], checkpoint, *(str(word).format(tmp_path) for word in argv[1:]), before=pause) as job:
        job.line("ready")
        assert not interrupted(job).strip()
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_it_ends_a_job_under_mpirun(checkpoint, tmp_path):
    (prompts := tmp_path / "in.txt").write_text("Hi\n" * 100_000)
    argv = ["generate", checkpoint, "-i", prompts, "-o", output := tmp_path / "out.jsonl"]
    with jobs.running(*jobs.launcher("mpich", 2), "-c", START + MAIN, *argv) as job:
        wait_for(lambda: output.exists() and output.read_bytes(), 900)
        job.process.send_signal(signal.SIGINT)
        job.status()  # Which one that is, the launcher decides.
    assert "Traceback" not in job.output
    assert all("text" in json.loads(line) for line in output.read_bytes().splitlines())


@pytest.mark.heavy
def test_in_a_chat_it_ends_the_answer_and_then_the_chat(checkpoint):
    keyboard, terminal = pty.openpty()
    before = (
        f"sys.stdin = open({os.ttyname(terminal)!r})\n"
        "import autodeploy.cli.terminal as terminal\n"
        "terminal.stream = lambda result: [print('\\nanswering'), time.sleep(900)]"
    )
    with open(keyboard, "wb", buffering=0) as keys, open(terminal), command("chat", checkpoint, before=before) as job:
        for _ in range(2):
            keys.write(b"Hello\n")
            job.line("answering")
            job.process.send_signal(signal.SIGINT)
        assert job.process.stdout.read(3) == "\n> "
        # Python's `input` misses a signal that comes between its prompt and its read.
        wait_for(lambda: psutil.Process(job.process.pid).status() == psutil.STATUS_SLEEPING)
        time.sleep(0.5)
        interrupted(job)
