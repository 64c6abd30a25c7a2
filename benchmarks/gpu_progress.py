"""A pytest plugin that prints lines of JSON for gpu_jobs.py, with each failure as soon as it is known."""

import json
import re
from collections.abc import Generator
from typing import Any

import pytest

_TAIL = 2500  # Characters of each failure.
_MAX_FAILURES = 30  # A fault that breaks the CUDA context fails every later test of its worker.


class Progress:
    """Counts the tests of a session, and prints the counts as they change."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.passed = 0
        self.failures: dict[str, str] = {}
        self.skipped: dict[str, str] = {}
        self.running: set[str] = set()

    def show(self, **findings: Any) -> None:
        terminal = self.config.get_terminal_writer()
        terminal.write(f"\n{json.dumps(findings)}\n", flush=True)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.running.add(nodeid)
        self.show(tests_passed=self.passed, running=sorted(self.running))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.passed += report.passed and report.when == "call"
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-_TAIL:] if len(self.failures) < _MAX_FAILURES else ""
            self.show(failures=self.failures)
        elif report.skipped:
            self.skipped[report.nodeid] = getattr(report, "wasxfail", None) or report.longrepr[2]
            self.show(skipped=self.skipped)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self.running.discard(nodeid)
        self.show(tests_passed=self.passed, running=sorted(self.running))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.show(tests_selected=session.testscollected)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, object, object]:
    """With no network, a test of real weights runs only if they are in the Hugging Face cache."""
    try:
        return (yield)
    except OSError as error:
        if re.search("HF_HUB_OFFLINE is set|couldn't find them in the", str(error)):
            pytest.skip(str(error).splitlines()[0])
        raise


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Progress(config))
