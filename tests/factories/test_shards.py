"""Which file each tensor is read from."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from autodeploy import LLM, CheckpointError
from tests.factories.test_checkpoints import assert_same_weights, edit_config, open_model
from tests.support import tiny

KEY = "model.layers.0.mlp.down_proj.weight"
STRAY = {KEY: torch.ones(72, 100)}


def reshard(folder, shards, home, index="model.safetensors.index.json"):
    """Deals the other weights out over `shards`, which start with the tensors given. The index puts KEY in `home`."""
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items() if key != KEY}
    (folder / "model.safetensors").unlink()
    weight_map = {key: list(shards)[number % len(shards)] for number, key in enumerate(weights)}
    for name, extra in shards.items():
        save = torch.save if name.endswith(".bin") else save_file
        (folder / name).parent.mkdir(exist_ok=True)
        save({key: weights[key] for key in weights if weight_map[key] == name} | extra, folder / name)
    if home:
        weight_map[KEY] = home
    (folder / index).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def right(reference):
    return {KEY: reference.state_dict()[KEY]}


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_the_index_decides_between_copies(editable_checkpoint, reference, right, file):
    shards = {f"a-{file}": STRAY, f"b-{file}": right, f"c-{file}": STRAY}
    reshard(editable_checkpoint, shards, f"b-{file}", f"{file}.index.json")
    assert_same_weights(open_model(editable_checkpoint), reference)


@pytest.mark.heavy
def test_the_index_decides_for_the_cache_and_for_artifacts(editable_checkpoint, reference, right, tmp_path):
    shards = {"shards/a.safetensors": right, "shards/b.safetensors": STRAY}
    reshard(editable_checkpoint, shards, "shards/a.safetensors")
    options = {"cache_dir": tmp_path / "cache", "cache_max_gb": 1}

    def start(model, origin):
        with LLM(model, **options) as llm:
            assert llm.report.origin == origin
            tiny.assert_follows(reference, tiny.generate(llm, [1, 2], max_tokens=2, logprobs=5), 1e-3)
            if origin == "cache":
                llm.save(tmp_path / "artifact")

    start(editable_checkpoint, "capture")
    start(editable_checkpoint, "cache")
    start(tmp_path / "artifact", "artifact")
    (editable_checkpoint / "shards" / "a.safetensors").touch()
    start(editable_checkpoint, "capture")


@pytest.mark.parametrize("home", ["a.safetensors", None])
def test_the_only_copy_is_used_wherever_it_is_as_in_transformers(editable_checkpoint, right, home, caplog):
    reshard(editable_checkpoint, {"a.safetensors": {}, "b.safetensors": right}, home)
    assert_same_weights(open_model(editable_checkpoint), tiny.reference(editable_checkpoint))
    assert f"such as {KEY!r}" in caplog.text


def test_copies_that_differ_are_refused_if_the_index_names_neither(editable_checkpoint, right):
    shards = {"a.safetensors": {}, "b.safetensors": right, "c.safetensors": STRAY}
    reshard(editable_checkpoint, shards, "a.safetensors")
    with pytest.raises(CheckpointError, match=f"{KEY} differs between"):
        open_model(editable_checkpoint).read(KEY)


def test_the_config_can_name_the_weight_file(editable_checkpoint, reference):
    weights = {key: value.clone() for key, value in load_file(editable_checkpoint / "model.safetensors").items()}
    save_file(weights, editable_checkpoint / "tuned.safetensors")
    save_file(weights | STRAY, editable_checkpoint / "model.safetensors")
    edit_config(editable_checkpoint, transformers_weights="tuned.safetensors")
    assert_same_weights(open_model(editable_checkpoint), tiny.reference(editable_checkpoint))
    assert_same_weights(open_model(editable_checkpoint), reference)


def test_an_index_cannot_leave_its_folder(editable_checkpoint):
    reshard(editable_checkpoint, {"a.safetensors": {}}, "../b.safetensors")
    with pytest.raises(CheckpointError, match="outside the folder"):
        open_model(editable_checkpoint)
