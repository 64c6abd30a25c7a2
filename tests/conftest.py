import gc
import logging
import os
import shutil
from importlib.util import find_spec

if "PYTEST_XDIST_WORKER" in os.environ:  # Workers share the cores. OpenMP reads these when PyTorch is imported.
    os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}

import pytest
import torch

if not torch.cuda.is_available():
    if "AUTODEPLOY_NEEDS_GPU" in os.environ:  # `make gpu-check` must not pass on the interpreter.
        raise pytest.UsageError("PyTorch sees no GPU. Check the driver and the build of PyTorch.")
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this on import, and transformers imports Triton.

from autodeploy import LLM
from tests.support import tiny

if not torch.cuda.is_available() and find_spec("triton"):
    from tests.support.gpu import strict_interpreter
    from tests.support.gpu.strict_memory import faults

    strict_interpreter.install()

    @pytest.fixture(autouse=True)
    def _no_kernel_overruns_or_races():
        yield
        found, faults[:] = faults[:], []
        assert not found


@pytest.fixture(scope="session", autouse=True)
def _no_options_from_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AD_")]:
            patch.delenv(name)
        patch.setenv("AD_DEVICE", "cpu")
        patch.setenv("AD_CACHE_MAX_GB", "0")
        yield


@pytest.fixture(autouse=True)
def _log_level_is_restored():
    """A command that runs in this process sets it, which would hide the records of later tests."""
    logger = logging.getLogger("autodeploy")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """A deployment collects garbage between its stages. That need not walk all that has been imported, each time."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that compiles needs a process without the interpreter, so it is known by the script that it runs."""
    for item in items:
        if "run_script" in item.function.__code__.co_names:
            item.add_marker("compiles_ahead")


def pytest_sessionfinish():
    gc.unfreeze()  # Else Triton reports its objects as leaks when the process ends.


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def editable_checkpoint(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture(scope="session")
def reference(checkpoint):
    return tiny.reference(checkpoint)


@pytest.fixture(scope="session", params=["in turn", "overlapped"])
def llm(request, checkpoint):
    in_turn = request.param == "in turn"
    with LLM(checkpoint, max_num_tokens=48, disable_overlap_scheduler=in_turn, num_threads=2 if in_turn else 1) as llm:
        yield llm
