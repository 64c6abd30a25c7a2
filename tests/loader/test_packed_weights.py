"""The CPU's packed matrices in the compile cache: a warm start maps them, and bad ones are never served."""

import os
from functools import partial

import pytest
import torch

from autodeploy import LLM, CheckpointError
from autodeploy.backends.cpu.weights import CpuWeights
from autodeploy.executor import startup
from autodeploy.loader import packed_entry
from autodeploy.store import packed_weights
from tests.support import tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "llama", torch.bfloat16, hidden_size=96)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a model, and returns its report, its answer and the number of matrices of weights that it packed."""
    monkeypatch.setattr(packed_entry, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(packed_weights, "_HUGE_PAGE", 1000)
    monkeypatch.setattr(startup, "_may_have_snapshot", lambda args: False)
    packed = []

    def pack(weights, node, use, real=CpuWeights._pack):
        packed.extend([node] * (node.token_axis is None))
        return real(weights, node, use)

    def start(model, save_to=None, **options):
        with LLM(model, device="cpu", **{"cache_dir": tmp_path / "cache", "cache_max_gb": 1} | options) as llm:
            output = tiny.generate(llm, tiny.prompts(20)[0], max_tokens=5, logprobs=2).outputs[0]
            if save_to:
                llm.save(save_to)
        count = len(packed)
        packed.clear()
        return llm.report, output, count

    monkeypatch.setattr(CpuWeights, "_pack", pack)
    return start


def packed_file(tmp_path):
    (file,) = tmp_path.glob("cache/*/*/packed.bin")
    return file


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_warm_start_packs_nothing_and_gives_the_same_bits(start, model, tmp_path, quantize):
    first, expected, count = start(model, quantize=quantize)
    assert count
    report, output, count = start(model, quantize=quantize, max_seq_len=99, save_to=tmp_path / "artifact")
    assert (report.origin, report.verified, output, count) == ("cache", True, expected, 0)
    assert report.quantization_error == first.quantization_error
    assert not list(tmp_path.glob("cache/*/*/weights-*"))  # The cache holds the weights once.

    # The artifact's weights were quantized anew from the checkpoint.
    assert start(tmp_path / "artifact")[1] == expected
    assert start(tmp_path / "artifact")[1:] == (expected, 0)
    weights = tmp_path / "artifact/weights-00000.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(CheckpointError, match="damaged in weights"):
        start(tmp_path / "artifact")


def test_bad_matrices_are_packed_again(start, model, tmp_path, caplog):
    start = partial(start, model, quantize="int4")
    _, expected, count = start()
    file = packed_file(tmp_path)

    os.utime(file, (1, 1))  # As after a copy.
    assert start()[1:] == (expected, 0)
    assert "packed again" not in caplog.text

    def flip_one_bit(data):
        return data[:-200] + bytes([data[-200] ^ 1]) + data[-199:]

    # Verification finds the last, which keeps the file's size and time.
    for damage, keeps_time in ((flip_one_bit, False), (lambda x: x[:100], False), (lambda x: x[::-1], True)):
        status = file.stat()
        file.write_bytes(damage(file.read_bytes()))
        if keeps_time:
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        caplog.clear()
        report, output, new_count = start()
        assert (report.origin, output, new_count) == ("cache", expected, count)
        assert "packed again" in caplog.text
        assert start()[2] == 0


def test_other_kernels_do_not_take_them(start, model, monkeypatch):
    first, _, count = start(model, quantize="int4")
    if first.kernels == "baseline":
        pytest.skip("there is only one build of the kernels")
    monkeypatch.setenv("AUTODEPLOY_CPU_KERNELS", "baseline")
    report, _, new_count = start(model, quantize="int4")
    assert (report.origin, report.verified) == ("cache", True)
    assert new_count >= count - 1
