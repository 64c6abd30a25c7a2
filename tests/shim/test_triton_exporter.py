"""NeMo's exporter with no server, against transformers and PEFT."""

import importlib.util

import numpy
import pytest

from autodeploy import CheckpointError, OptionError, RequestError
from autodeploy.cli.main import main
from autodeploy.shim.triton import TritonExporter
from tests.support.triton_tensors import column, greedy, texts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

HAS_PYTRITON = bool(importlib.util.find_spec("pytriton"))


@pytest.fixture(scope="module")
def exporter(checkpoint, adapter):
    exporter = TritonExporter()
    exporter.add_lora_models("early", adapter)
    exporter.export(checkpoint, enable_lora=True, max_batch_size=4)
    exporter.add_lora_models("tuned", adapter)
    yield exporter
    exporter.shutdown()


def test_forward_is_greedy_by_default_with_and_without_an_adapter(exporter, reference, tuned):
    assert exporter.forward(["one", "twö"]) == [greedy(reference, prompt, 64) for prompt in ("one", "twö")]
    assert greedy(tuned, "one", 9) != greedy(reference, "one", 9)
    for name in ("early", "tuned"):
        assert exporter.forward(["one"], 9, lora_model_name=name) == [greedy(tuned, "one", 9)]
    assert exporter.forward([]) == []


def test_each_request_and_each_row_has_its_own_options(exporter, reference, tuned):
    hot = {"top_k": [0, 1, 0, 0], "top_p": [1, 1, 1e-6, 1], "temperature": [50, 50, 50, 0]}  # One row is sampled.
    first, second, third = exporter.triton_infer_fn(
        [
            {
                "prompts": column("one", "two"),
                "max_output_len": column(3, 9, dtype=numpy.int64),
                "lora_model_name": column("", "tuned"),
            },
            {"prompts": column("twö", dtype=bytes)},
            {"prompts": column(*["one"] * 4)} | {name: column(*values) for name, values in hot.items()},
        ]
    )
    assert texts(first) == [greedy(reference, "one", 3), greedy(tuned, "two", 9)]
    assert texts(second) == [greedy(reference, "twö", 64)]
    assert [text == greedy(reference, "one", 64) for text in texts(third)] == [False, True, True, True]


@pytest.mark.parametrize(
    ("tensors", "reason"),
    [
        ({"max_output_len": column(0)}, "max_output_len must be an integer of at least 1"),
        ({"top_p": column(2.0)}, "top_p must be"),
        ({"top_k": column(1, 2)}, "'top_k' has the shape"),
        ({"topk": column(1)}, "Did you mean 'top_k'"),
        ({"lora_model_name": column("tunde")}, "Did you mean 'tuned'"),
        ({"prompts": column(b"\xff")}, "'prompts' must be UTF-8"),
        ({"prompts": column()}, "at least one text"),
        ({"prompts": column("x" * 500)}, "501 tokens"),
    ],
)
def test_a_failure_is_raised_and_is_no_answer(exporter, tensors, reason):
    with pytest.raises(RequestError, match=reason):
        exporter.triton_infer_fn([{"prompts": column("one")} | tensors])


def test_a_bad_adapter_is_rejected_and_not_kept(exporter, tmp_path):
    with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        exporter.add_lora_models("empty", tmp_path)
    assert list(exporter.lora_models) == ["early", "tuned"]


def test_steps_out_of_order(checkpoint, adapter, tmp_path):
    exporter = TritonExporter()
    with pytest.raises(RequestError, match=r"Call export\(\) first"):
        exporter.forward(["one"])
    (tmp_path / "context").mkdir()
    with pytest.raises(CheckpointError, match="is a NeMo checkpoint"):
        exporter.export(tmp_path)
    exporter.add_lora_models("tuned", adapter)
    with pytest.raises(OptionError, match="enable_lora=True"):
        exporter.export(checkpoint)
    assert exporter.model is None


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", ""], "--host '' must be"),
        (["--triton-model-name", "a/b"], "--triton_model_name must be"),
        (["--lora", "a=x", "--lora", "a=y"], "one name twice"),
        (["--http-port", "8001"], "must differ"),
        pytest.param([], "the extra pytriton", marks=pytest.mark.skipif(HAS_PYTRITON, reason="It is installed.")),
    ],
)
def test_the_command_checks_before_it_loads(flags, reason, capsys):
    assert main(["triton", "absent", *flags]) == 1
    assert reason in capsys.readouterr().err
