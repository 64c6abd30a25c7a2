"""Fixtures for the tests of the CUDA backend."""

from functools import cache

import pytest
import torch

from autodeploy import platforms
from autodeploy.backends.cuda.kernels import dense
from autodeploy.loader.verification.checks import ModelVerifier
from tests.support import tiny, zoo_models
from tests.support.gpu.engines import SMALLEST, shapes
from tests.support.gpu.fake_gpu import StandInGpu, some_gpu


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that saves a tiny checkpoint of a model type, or one of SMALLEST, and returns its folder."""

    @cache
    @torch.no_grad()
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        if name in SMALLEST:
            model_type, fields = SMALLEST[name]
            tiny.model(model_type, **fields).save_pretrained(folder)
        else:
            zoo_models.save_checkpoint(name, folder)
        return folder

    return save


@pytest.fixture
def gpu(monkeypatch):
    """The GPU that models load on: a real one, or else a fake on which Triton's interpreter runs the kernels."""
    gpu = some_gpu()
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    return gpu


@pytest.fixture
def stand_in(monkeypatch):
    """A fake GPU that lists its kernel launches and runs none. It is for tests of the logic around the kernels."""
    gpu = StandInGpu()
    gpu.launches = []
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    monkeypatch.setattr(ModelVerifier, "verify", lambda *_: 0.0)
    monkeypatch.setattr(type(dense._norm_kernel), "run", lambda k, *a, **kw: gpu.launches.append((k, shapes(a), kw)))
    return gpu
