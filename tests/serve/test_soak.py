"""`make soak` must be able to fail."""

import pytest

from tests.scripts import soak

FAULTS = """
import itertools
from autodeploy.engine.block_pool import BlockPool
from autodeploy.serve.generation import Generation
from autodeploy.serve.service import Service

admit, submit, release, calls, kept = Service.admit, Generation.submit, BlockPool.release, itertools.count(), []

def leaking(self, *args):
    kept.append(b"x" * 100_000)
    return admit(self, *args)

def unreliable(self, prompt, params, *args):
    if (number := next(calls)) % 50 == 0:
        raise KeyError("planted")
    self.lora = None if number % 2 else self.lora
    return submit(self, prompt, params, *args)

def forgetful(self, blocks):
    if blocks:
        BlockPool.release = release
        release(self, blocks[:-1])

Service.admit, Generation.submit, BlockPool.release = leaking, unreliable, forgetful
"""


@pytest.mark.heavy
def test_it_finds_each_fault_that_is_planted(tmp_path):
    (package := tmp_path / "planted_faults").mkdir()
    (package / "__init__.py").write_text(FAULTS)
    problems = "\n".join(soak.soak(tmp_path, count=300, crowded_flags=["--custom_module_dirs", package]))
    for finding in (
        "Blocks are lost",
        "Memory has grown",
        "Status 500",
        "Another answer than alone",
        "request has failed",
    ):
        assert finding in problems
