"""The cache of plans under `cache_dir`."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaMLP

from autodeploy import LLM, LlmArgs
from autodeploy.cli.main import main
from autodeploy.loader import compile_cache
from autodeploy.loader.verification.checks import ModelVerifier
from autodeploy.store import exported_model
from autodeploy.store.cache import CompileCache
from tests.support import tiny
from tests.support.artifacts import answer, edit, flip


@pytest.fixture
def start(editable_checkpoint, tmp_path):
    """Where the plan has come from, and an answer."""

    def start(**options):
        with LLM(editable_checkpoint, **{"cache_dir": tmp_path / "cache", "cache_max_gb": 1} | options) as llm:
            return llm.report.origin, answer(llm)

    start.entries = CompileCache(str(tmp_path / "cache")).entries
    return start


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "enable_lora": True}], ids=["floats", "int4"])
def test_a_second_start_builds_no_module(start, options, monkeypatch):
    first = start(**options)
    monkeypatch.setattr("autodeploy.factories.AutoModelForCausalLMFactory._build_model", None)
    monkeypatch.setattr("autodeploy.factories.AutoModelForCausalLMFactory.config", None)
    assert (first[0], start(max_batch_size=3, max_seq_len=99, **options)) == ("capture", ("cache", first[1]))
    (entry,) = start.entries()
    assert bool(list(entry.path.glob("weights*.safetensors"))) == ("quantize" in options)


def test_all_that_shapes_a_graph_is_in_the_key(start, editable_checkpoint, monkeypatch):
    _, before = start()
    for options in ({"dtype": "bfloat16"}, {"quantize": "int8"}, {"model_kwargs": {"rms_norm_eps": 0.1}}):
        origin, changed = start(**options)
        assert (origin, changed == before) == ("capture", False)
    path = editable_checkpoint / "model.safetensors"
    status = path.stat()
    weights = {name: x.clone() for name, x in load_file(path).items()}
    weights["model.norm.weight"] += 1e-5  # Too little for verification to see.
    save_file(weights, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert start()[0] == "capture"
    monkeypatch.setattr(compile_cache, "version", lambda name: "99")
    assert [start()[0], start()[0]] == ["capture", "cache"]


def test_new_weights_of_a_known_architecture_are_verified_and_not_traced(start, editable_checkpoint, tmp_path):
    def started(folder, **options):
        with LLM(folder, quantize="int4", **{"cache_dir": tmp_path / "cache", "cache_max_gb": 1} | options) as llm:
            assert llm.report.verified
            return "capture" in llm.report.seconds, answer(llm)

    _, base = started(editable_checkpoint)
    tuned = shutil.copytree(editable_checkpoint, tmp_path / "tuned")
    weights = {name: x.flip(0) for name, x in load_file(tuned / "model.safetensors").items()}
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    _, expected = started(tuned, cache_max_gb=0)
    assert started(tuned) == (False, expected)
    assert expected != base

    def spoil(tensors):
        for name in tensors:
            tensors[name] = tensors[name].flip(-1) if name.startswith("tensors/") else tensors[name]

    for entry in start.entries():
        edit(entry.path, "blueprint.safetensors", spoil)
    assert started(shutil.copytree(tuned, tmp_path / "copy")) == (True, expected)

    # No probe is long enough to show this change.
    config = json.loads((tuned / "config.json").read_text())
    config["max_position_embeddings"] -= 1
    (tuned / "config.json").write_text(json.dumps(config))
    assert started(tuned)[0]


def test_an_edit_to_any_module_of_the_package_changes_the_key(checkpoint, monkeypatch):
    args = LlmArgs(model=checkpoint, cache_max_gb=1)
    factory = args.create_factory()
    factory.prefetch_checkpoint()
    before = compile_cache.cache_key(args, factory)
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == "autodeploy"]
    files = {Path(module.__file__).resolve() for module in modules if getattr(module, "__file__", None)}
    assert any("formats" in file.parts for file in files)  # A nested folder behind a link.
    stamp = compile_cache.stamp
    resolved = {path: path.resolve() for path in compile_cache.source_files()}
    for file in files:
        monkeypatch.setattr(
            compile_cache, "stamp", lambda path, edited=file: resolved.get(path) == edited or stamp(path)
        )
        assert compile_cache.cache_key(args, factory) != before, file


def test_a_damaged_or_wrong_entry_is_built_again(start, caplog):
    _, expected = start(quantize="int8")
    (entry,) = start.entries()

    def spoil():
        edit(entry.path, "blueprint.safetensors", lambda tensors: tensors["expected/served"].mul_(2))

    for damage in (
        lambda: flip(entry.path / "weights-00000.safetensors"),
        (entry.path / "autodeploy.json").unlink,
        spoil,
    ):
        damage()
        assert start(quantize="int8") == ("capture", expected)
        assert start(quantize="int8") == ("cache", expected)
    assert caplog.text.count("is built again") == 3


def test_a_wrong_entry_that_cannot_be_removed_is_passed_over(start, monkeypatch, caplog):
    _, expected = start()
    (entry,) = start.entries()
    edit(entry.path, "blueprint.safetensors", lambda tensors: tensors["expected/served"].mul_(2))
    monkeypatch.setattr(CompileCache, "discard", lambda *_: False)
    assert start() == ("capture", expected)
    assert caplog.text.count("is built again") == 1


def test_a_full_or_unwritable_folder_only_warns(start, tmp_path, monkeypatch, caplog):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").touch()
    start(cache_dir=tmp_path / "file")
    monkeypatch.setattr(exported_model, "save_file", fill)
    start()
    assert caplog.text.count("is not cached") == 2
    assert not list((tmp_path / "cache/deployments").iterdir())


def test_the_least_recently_used_entries_go_and_the_command_clears_the_rest(tmp_path, capsys):
    cache = CompileCache(str(tmp_path), 3500)
    keys = [str(number) * 32 for number in range(5)]

    def add(key, size=1000):
        cache.add(
            key, {"model": f"model {key[0]}"}, lambda draft: (draft / "data").write_bytes(bytes(size - 200)), size
        )

    for age, key in enumerate(keys[:3]):
        add(key)
        os.utime(cache.path / key, (age, age))
    cache.open(keys[0])
    add(keys[3])
    add(keys[4], 4000)
    assert {entry.path.name for entry in cache.entries()} == {keys[0], keys[2], keys[3]}
    (cache.path / "mine").mkdir()
    assert main(["cache", "list", "--cache-dir", str(tmp_path)]) == 0
    assert "'model 2'" in capsys.readouterr().out
    assert main(["cache", "clear", "--cache-dir", str(tmp_path)]) == 0
    assert "Removed 3 entries" in capsys.readouterr().out
    assert [path.name for path in cache.path.iterdir()] == ["mine"]


def test_weights_that_transformers_rearranges_come_through_the_module(tmp_path):
    folder = tiny.save(tmp_path / "model", "mixtral", torch.bfloat16)
    with (
        LLM(folder, cache_dir=tmp_path, cache_max_gb=1) as first,
        LLM(folder, cache_dir=tmp_path, cache_max_gb=1) as second,
    ):
        assert (second.report.origin, answer(second)) == ("cache", answer(first))


def test_a_model_whose_code_is_patched_is_not_cached(start, monkeypatch):
    _, before = start()
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x) / 2)
    origin, patched = start()
    assert (origin, patched == before) == ("capture", False)
    monkeypatch.setattr(LlamaMLP, "forward", forward)
    assert start() == ("cache", before)


def test_an_entry_may_be_evicted_during_a_start(start, tmp_path, monkeypatch):
    _, expected = start(quantize="int8")
    monkeypatch.setattr(
        ModelVerifier,
        "__init__",
        lambda *args, init=ModelVerifier.__init__: CompileCache(str(tmp_path / "cache")).clear() or init(*args),
    )
    assert start(quantize="int8") == ("cache", expected)
