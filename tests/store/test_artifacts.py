"""Artifacts: what they hold, how they are written, and what becomes of a damaged one."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from autodeploy import (
    LLM,
    CheckpointError,
    DeploymentError,
    LoRARequest,
    ModelFactory,
    ModelFactoryRegistry,
    OptionError,
    SamplingParams,
)
from autodeploy.backends.cpu import select
from autodeploy.cli.main import main
from autodeploy.graph import probe
from autodeploy.graph.export import capture
from autodeploy.plan import rows
from autodeploy.store import folder as folders
from autodeploy.store.exported_model import ExportedModel
from autodeploy.store.weights import StoredWeights, write_weights
from tests.support import adapters, tiny
from tests.support.artifacts import CHAT, RELEASED, answer, edit, flip


@pytest.fixture
def no_capture(monkeypatch):
    return lambda: monkeypatch.delattr(capture, "capture")


@pytest.fixture(scope="module")
def built(checkpoint, tmp_path_factory):
    """From a copy of the checkpoint that is gone."""
    root = tmp_path_factory.mktemp("built")
    with LLM(shutil.copytree(checkpoint, root / "source")) as llm:
        result = llm.save(root / "artifact"), answer(llm)
    shutil.rmtree(root / "source")
    return result


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "artifact")


def test_it_starts_alone_and_imports_no_model(built):
    script = (
        "import json, pickle, socket, sys, autodeploy, torch\n"
        "socket.socket.connect = torch.load = None\n"
        "llm = autodeploy.LLM.from_artifacts(sys.argv[1])\n"
        "assert 'transformers.modeling_utils' not in sys.modules\n"
        "params = autodeploy.SamplingParams(max_tokens=6, ignore_eos=True)\n"
        f"tokens = llm.generate({CHAT}, params).outputs[0].token_ids\n"
        "print(json.dumps([llm.report.origin, llm.report.verified, tokens]))"
    )
    printed = subprocess.run([sys.executable, "-c", script, built[0]], stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == ["artifact", True, built[1][1].token_ids]
    assert {file.suffix for file in built[0].iterdir()} == {".json", ".safetensors"}


def test_it_takes_other_kernels_sizes_modes_and_adapters(
    built, checkpoint, reference, tmp_path, monkeypatch, no_capture
):
    no_capture()
    with LLM(built[0]) as llm:
        assert answer(llm) == built[1]
    monkeypatch.setenv(select.KERNELS_VARIABLE, "baseline")
    request = LoRARequest("a", 1, adapters.save(tmp_path, checkpoint, use_dora=True))
    params = SamplingParams(max_tokens=4, logprobs=2)
    with LLM(built[0], enable_lora=True, max_seq_len=20) as llm:
        assert llm.report.kernels == "baseline"
        result = llm.generate([1, 2], params, use_tqdm=False, lora_request=request)
    tiny.assert_follows(adapters.reference(checkpoint, tmp_path), result, 1e-3)
    with LLM(built[0], mode="transformers") as llm:
        tiny.assert_follows(reference, llm.generate([1, 2], params, use_tqdm=False), 1e-3)


@pytest.mark.parametrize(
    ("family", "options", "later"),
    [
        ("gpt2", {"quantize": "int4"}, {}),
        ("mixtral", {"quantize": "int8"}, {}),
        ("llama", {"dtype": "bfloat16"}, {}),
        ("llama", {"mode": "transformers"}, {}),
        pytest.param("llama", {"quantize": "int4", "world_size": 2}, {"world_size": 2}, marks=pytest.mark.heavy),
    ],
)
def test_it_gives_the_answers_of_the_llm_that_saved_it(tmp_path, family, options, later, no_capture):
    source = tiny.save(tmp_path / "source", family)
    with LLM(source, **options) as llm:
        folder, expected, report = llm.save(tmp_path / "artifact"), answer(llm), llm.report
    size = sum(file.stat().st_size for file in folder.glob("weights*"))
    assert "mode" in options or size < 0.55 * (source / "model.safetensors").stat().st_size
    no_capture()
    with LLM(folder, **later) as llm:
        assert answer(llm) == expected
        assert (llm.report.mode, llm.report.quantization_error) == (report.mode, report.quantization_error)
        llm.save(folder)
    assert json.loads((folder / "autodeploy.json").read_text())["verification"]["mode"] == report.mode


def test_images(tmp_path, no_capture):
    from tests.support import tiny_vision

    source, image = tiny_vision.save(tmp_path / "source", "llava"), torch.arange(48 * 48 * 3).view(48, 48, 3).byte()
    chat = {"messages": [{"role": "user", "content": [{"type": "image", "image": image.numpy()}, "What?"]}]}
    with LLM(source, quantize="int8") as llm:
        folder, expected = llm.save(tmp_path / "artifact"), tiny.generate(llm, chat, max_tokens=4, logprobs=2)
    shutil.rmtree(source)
    no_capture()
    with LLM(folder) as llm:
        assert tiny.generate(llm, chat, max_tokens=4, logprobs=2).outputs == expected.outputs


@pytest.mark.parametrize(("version", "model"), [(1, "hybrid"), *((x, "llama") for x in range(1, folders.FORMAT + 1))])
def test_every_released_format_opens(version, model, monkeypatch):
    """These files never change. The logprobs beside them are those of transformers, on the dequantized weights."""
    monkeypatch.setattr(probe, "run_reference", None)  # One of them has no config to build the module from.
    expected = json.loads((RELEASED / f"format-{version}-{model}.json").read_text())
    with LLM(RELEASED / f"format-{version}-{model}", dtype="float32", enable_lora=True) as llm:
        assert (llm.report.mode, llm.report.quantization, llm.report.verified) == ("graph", "int4", True)
        prompt, output = answer(llm)
    assert (prompt, output.token_ids) == (expected["prompt"], expected["tokens"])
    assert tiny.chosen_logprobs(output) == pytest.approx(expected["logprobs"], abs=1e-3)


def stored_keys(folder):
    """The path of every key in the format's own JSON files, and the groups of the plan's tensors."""
    by_name = {"files", "names", "matches", "coded", "weights.json"}  # Their keys depend on the model.

    def paths(value, path):
        yield path
        if isinstance(value, dict):
            for key, item in value.items():
                yield from paths(item, (*path, "*" if path[-1] in by_name else key))

    keys = {("tensor group", key.partition("/")[0]) for key in load_file(folder / "blueprint.safetensors")}
    for name in ("autodeploy.json", "blueprint.json", "weights.json", "factory.json"):
        keys.update(paths(json.loads((folder / name).read_text()), (name,)))
    return keys


def test_a_new_artifact_has_the_keys_of_the_released_one(checkpoint, tmp_path):
    with LLM(checkpoint, quantize="int4") as llm:
        folder = llm.save(tmp_path / "artifact")
    assert stored_keys(folder) == stored_keys(RELEASED / f"format-{folders.FORMAT}-llama")


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_a_released_artifact_is_written_again_byte_for_byte(model, tmp_path):
    released = folders.Folder(RELEASED / f"format-1-{model}")
    exported = ExportedModel.read(released)
    exported.graph.plan = exported.graph.new_plan().to_data()
    exported.write(tmp_path)
    weights = StoredWeights(released)
    write_weights(tmp_path, ((name, weights.read(name)) for name in released.json("weights.json")))
    for name in ("blueprint.json", "weights.json"):
        assert (tmp_path / name).read_bytes() == (released.path / name).read_bytes()


def test_an_infinite_argument_of_an_op_is_stored(tmp_path):
    exported = ExportedModel.read(folders.Folder(RELEASED / "format-1-llama"))
    plan = exported.graph.new_plan()
    plan.output = rows("clamp", plan.output.width, x=plan.output, low=-math.inf, high=None)
    exported.graph.plan = plan.to_data()
    with folders.writing(tmp_path / "artifact", {}) as folder:
        exported.write(folder)
    assert ExportedModel.read(folders.Folder(tmp_path / "artifact")).graph.new_plan().output["low"] == -math.inf


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("autodeploy.json", lambda x: x.pop("format"), "format: Field required"),
        ("autodeploy.json", lambda x: x["files"]["config.json"].pop("crc32"), "files.config.json.crc32: Field"),
        ("blueprint.json", lambda x: x.update(dtype="int8"), "dtype: Input should be"),
        ("blueprint.json", lambda x: x.update(num_weights="1"), "num_weights: Input should be"),
        ("blueprint.json", lambda x: x["graph"].update(other=1), "graph.other: Extra inputs"),
        ("blueprint.json", lambda x: x["graph"]["plan"].pop("coded"), "graph.plan.coded: Field required"),
        ("blueprint.json", lambda x: x["graph"]["plan"]["nodes"][2].pop(), "ValueError: not enough values"),
        ("weights.json", lambda x: x["model.embed_tokens.weight"].pop("fields"), "model.embed_tokens.weight: "),
        ("weights.json", lambda x: x["model.norm.weight"].update(file="../x"), "ValueError: it names '../x'"),
    ],
)
def test_json_that_breaks_its_schema_is_named_with_the_cause(tmp_path, name, change, cause):
    folder = shutil.copytree(RELEASED / "format-1-llama", tmp_path / "artifact")
    edit(folder, name, change)
    with pytest.raises(CheckpointError, match=re.escape(f"damaged in {name} ({cause}")):
        LLM(folder, skip_tokenizer_init=True)


def test_weights_that_have_changed_since_the_start_are_not_used(editable_checkpoint, copy, tmp_path, monkeypatch):
    dora = adapters.save(tmp_path / "dora", editable_checkpoint, use_dora=True)
    with LLM(editable_checkpoint, enable_lora=True) as llm:
        monkeypatch.chdir(dora)
        with pytest.raises(OptionError, match="current folder"):
            llm.save(".")
        flip(editable_checkpoint / "model.safetensors")
        for use in (lambda: llm.save(copy), lambda: llm.load_adapter("a", dora)):
            with pytest.raises(CheckpointError, match="has changed since"):
                use()
    assert folders.Folder(copy).checked("weights-00000.safetensors")


def test_saving_names_a_value_that_the_format_cannot_hold(checkpoint, tmp_path):
    with LLM(checkpoint) as llm:
        llm._source.exported.__dict__["max_positions"] = 400.5
        with pytest.raises(CheckpointError, match=r"cannot hold .* max_positions"):
            llm.save(tmp_path / "artifact")
    assert not list(tmp_path.iterdir())


def test_a_factory_of_ones_own_with_random_weights(tmp_path):
    @ModelFactoryRegistry.register("Random")
    class Random(ModelFactory):
        def _build_model(self, device):
            class Model(torch.nn.Sequential):
                def forward(self, input_ids, position_ids):
                    return super().forward(input_ids)

            return Model(torch.nn.Embedding(50, 32), torch.nn.Linear(32, 50))

        def _load_checkpoint(self, model, device):
            pass

    with LLM("none", model_factory="Random") as llm:
        folder, expected = llm.save(tmp_path / "artifact"), tiny.generate(llm, [1], max_tokens=3, logprobs=1).outputs
    with LLM(folder, skip_tokenizer_init=True) as llm:
        assert tiny.generate(llm, [1], max_tokens=3, logprobs=1).outputs == expected


def test_an_adapter_of_a_head_with_a_bias_fits_a_quantized_artifact(tmp_path):
    source = tiny.save(tmp_path / "source", "phi")
    request = LoRARequest("a", 1, adapters.save(tmp_path / "lora", source, target_modules=["lm_head"]))
    with LLM(source, quantize="int8", enable_lora=True) as llm:
        folder, expected = llm.save(tmp_path / "artifact"), answer(llm, lora_request=request)
    with LLM(folder, enable_lora=True) as llm:
        assert answer(llm, lora_request=request) == expected != answer(llm)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 9)], ids=["bit", "lost", "cut"])
def test_damage_to_any_file_is_named(built, tmp_path, damage):
    for file in built[0].iterdir():
        damage((folder := shutil.copytree(built[0], tmp_path / file.name)) / file.name)
        with pytest.raises(CheckpointError, match=f"damaged in {file.name} "):
            LLM(folder, skip_tokenizer_init=True)


def test_a_newer_format_asks_for_an_upgrade(copy):
    edit(copy, "autodeploy.json", lambda manifest: manifest.update(format=folders.FORMAT + 1, files=None))
    with pytest.raises(CheckpointError, match="Upgrade autodeploy"):
        LLM(copy)


def test_every_start_is_verified(copy):
    edit(copy, "weights-00000.safetensors", lambda tensors: tensors["model.norm.weight"].mul_(1.01))
    with pytest.raises(DeploymentError, match="verification failed"):
        LLM(copy)


def test_a_weight_of_another_shape_never_reaches_a_kernel(copy):
    edit(copy, "weights-00000.safetensors", lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}))
    with pytest.raises(CheckpointError, match=r"model\.norm\.weight has the shape \[3\]"):
        LLM(copy)


@pytest.mark.parametrize("op", ["aten.from_file.default", "aten._print.default", "aten.add_.Tensor", "load_library"])
def test_a_plan_may_only_compute(copy, op):
    edit(copy, "blueprint.json", lambda facts: facts["graph"]["plan"]["nodes"][0].__setitem__(0, op))
    with pytest.raises(CheckpointError, match="no plain computation"):
        LLM(copy)


def test_code_in_the_folder_is_not_run(copy, built):
    (copy / "own.py").write_text("raise SystemExit('It ran.')")
    edit(copy, "config.json", lambda config: config.update(auto_map={"AutoConfig": "own.Config"}))
    edit(
        copy, "tokenizer_config.json", lambda config: config.update(auto_map={"AutoTokenizer": ["own.Own", "own.Own"]})
    )
    with LLM(copy, trust_remote_code=True, enable_lora=True) as llm:
        assert answer(llm)[0] == built[1][0]


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"model_kwargs": {"rms_norm_eps": 1}}, {"revision": "main"}])
def test_options_that_shape_an_artifact_are_rejected_later(built, options):
    with pytest.raises(OptionError, match=f"{next(iter(options))} cannot change the artifact"):
        LLM(built[0], **options)


def test_saving_replaces_nothing_but_an_artifact(llm, checkpoint, copy):
    (copy / "notes.txt").write_text("mine")
    for path in (checkpoint, copy, copy / "notes.txt"):
        with pytest.raises(OptionError, match="something other than an artifact"):
            llm.save(path)
    with pytest.raises(CheckpointError, match="Cannot write"):
        llm.save(copy / "notes.txt" / "inside")
    with pytest.raises(CheckpointError, match="is no artifact"):
        LLM.from_artifacts(checkpoint)
    assert (copy / "notes.txt").read_text() == "mine"


def write(path, text):
    with folders.writing(path, {}) as staged:
        for name in ("a.json", "b.json"):
            (staged / name).write_text(json.dumps(text))


def test_writers_that_race_or_are_killed_leave_a_whole_folder(tmp_path):
    path = tmp_path / "folder"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [path] * 40, range(40)))
    script = (
        "import os, pathlib, sys, autodeploy.store.folder as folders\n"
        "with folders.writing(pathlib.Path(sys.argv[1]), {}) as staged:\n"
        "    (staged / 'a.json').write_text('-1')\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path], check=False).returncode == -signal.SIGKILL
    assert folders.Folder(path).json("a.json") == folders.Folder(path).json("b.json") >= 0
    assert len(list(tmp_path.iterdir())) == 2
    write(path, "last")
    assert list(tmp_path.iterdir()) == [path]


def test_the_commands(checkpoint, tmp_path, capsys):
    folder, lora = str(tmp_path / "artifact"), str(adapters.save(tmp_path / "lora", checkpoint))
    assert main(["build", str(checkpoint), "-o", folder, "--quantize", "int8", "--enable-lora"]) == 0
    assert "int8" in capsys.readouterr().out
    flags = ["--lora", lora, "--kv-cache-dtype", "int8", "--speculative-config", '{"decoding_type": "NGram"}']
    assert main(["generate", folder, "abab", "-o", "-", "--max-tokens", "9", *flags]) == 0
    assert main(["embed", folder, "abab", "a" * 500, "--dimensions", "5", "--no-normalize", *flags]) == 1
    generated, embedded, too_long = map(json.loads, capsys.readouterr().out.splitlines())
    with LLM(folder, enable_lora=True, kv_cache_config={"dtype": "int8"}) as llm:
        own = {"lora_request": llm.load_adapter("a", lora), "use_tqdm": False}
        assert generated["text"] == llm.generate("abab", SamplingParams(max_tokens=9), **own).outputs[0].text
        assert embedded["embedding"] == llm.embed("abab", dimensions=5, normalize=False, **own).tolist()
    assert "501 tokens" in too_long["error"]
