"""The processes of gpu_check.py. Each prints lines of JSON as it goes, so one that is stopped keeps what it found."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_TAIL = 6000  # Characters of output that are kept of a job that did not pass.


class Job:
    """One child process of the check, with its output and its status.

    The status is "not run", "unfinished", "skipped", "failed" or "passed". A line of JSON with "failures" in it fails
    the job at once, and a job that prints no line of JSON cannot pass.
    """

    def __init__(self, command: list[str], **variables: str) -> None:
        self.command = command
        self.variables = variables
        self.output = ""
        self.seconds = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._exit_code: int | None = None

    def start(self, folder: Path, environment: dict[str, str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        self._began = time.monotonic()
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": subprocess.STDOUT}
        environment = environment | self.variables
        self._process = subprocess.Popen(self.command, cwd=folder, env=environment, process_group=0, **streams)

    @property
    def is_running(self) -> bool:
        return self._process is not None and not self._log.closed

    def poll(self) -> None:
        if self._process and self.is_running:
            self._exit_code = self._process.poll()
            log = self._log.fileno()
            self.output = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")
            self.seconds = time.monotonic() - self._began
            if self._exit_code is not None:
                self.stop()

    def stop(self) -> None:
        """Ends its children too. It does not wait, since a process that hangs in the driver may never end."""
        if self._process and self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._log.close()

    @property
    def findings(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for line in self.output.splitlines():
            if line.startswith("{"):
                with suppress(ValueError):
                    found |= json.loads(line)
        return found

    @property
    def status(self) -> str:
        if self._process is None:
            return "not run"
        findings = self.findings
        if findings.get("failures"):
            return "failed"
        if self._exit_code is None:
            return "unfinished"
        if self._exit_code == 0 and findings and findings.get("tests_passed") != 0:
            return "passed"
        return "failed"

    def result(self) -> dict[str, Any]:
        status = self.status
        text = "\n".join(line for line in self.output.splitlines() if line and not line.startswith("{"))
        output = {"output": text[-_TAIL:]} if status in ("failed", "unfinished") else {}
        return {"status": status, "seconds": round(self.seconds), **self.findings, **output}


class SanitizerJob(Job):
    """Tests under compute-sanitizer, which does not work in every sandbox."""

    @property
    def status(self) -> str:
        if "Device not supported" in self.output:
            return "skipped"
        status = super().status
        if "========= Invalid" in self.output or (status == "passed" and "ERROR SUMMARY: 0 errors" not in self.output):
            return "failed"
        return status

    def result(self) -> dict[str, Any]:
        return super().result() | {"sanitizer": re.findall(r"(?m)^={9} +(\S.*)", self.output)[:40]}
