"""Runs real jobs, and finds every process that belongs to one."""

import os
import shutil
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.paths import SCRIPTS, python_path

BIN = Path(sys.executable).parent


def launcher(name, ranks):
    """Returns the start of a command that runs a Python file."""
    if name == "alone":
        return [sys.executable]
    if name == "torchrun":
        options = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        return [sys.executable, "-m", "torch.distributed.run", *options, "--local-addr=127.0.0.1"]
    if name == "mpich":
        path = shutil.which("mpirun", path=BIN)
        package = "the mpich wheel"
        options = []
    else:
        path = shutil.which("mpirun.openmpi")
        package = "Debian's openmpi-bin"
        options = ["--allow-run-as-root", "--oversubscribe"]
    if path is None:
        pytest.skip(f"It needs {package}.")
    return [path, *options, "-n", ranks, sys.executable]


def scenario(function, *arguments):
    return [SCRIPTS / "scenarios.py", function, *arguments]


class Job:
    """A running command. A mark in the environment identifies all processes that it starts."""

    def __init__(self, command, variables):
        self.mark = uuid.uuid4().hex
        environment = os.environ | {"PYTHONPATH": python_path(), "PYTHONUNBUFFERED": "1", "JOB_MARK": self.mark}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(list(map(str, command)), env=environment | variables, text=True, **pipes)
        self.output = ""

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("JOB_MARK") == self.mark and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()

    def line(self, start, seconds=900):
        """Returns the rest of the next line that begins with `start`. If none comes in time, the job is killed."""
        timer = threading.Timer(seconds, self.kill)
        timer.start()
        try:
            for line in self.process.stdout:
                self.output += line
                if line.startswith(start):
                    return line.removeprefix(start).strip()
        finally:
            timer.cancel()
        pytest.fail(f"The job ended, or ran for {seconds} s, without {start!r}:\n{self.output}")

    def status(self, seconds=900, text=None):
        """Waits for the end, after which none of its processes may be left."""
        self.output += self.process.communicate(text, timeout=seconds)[0]
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left, self.output
        return self.process.returncode


@contextmanager
def running(*command, **variables):
    job = Job(command, variables)
    try:
        yield job
    finally:
        job.kill()
        job.process.communicate()


def succeeds(*command, **variables):
    with running(*command, **variables) as job:
        assert job.status() == 0, job.output
    return job.output


def passes(start, function, *arguments, **variables):
    """Runs a scenario, and checks that rank 0 alone comes to the end of the script."""
    output = succeeds(*start, *scenario(function, *arguments), **variables)
    assert output.count("The scenario has passed.") == 1, output
    return output
