"""Tags and the local store of OpenLLM's interface, with a stand-in for the Hub."""

import shutil
from fnmatch import fnmatch

import pytest

from autodeploy import CheckpointError
from autodeploy.shim.openllm import LLM
from autodeploy.store import hub
from tests.support import adapters

OLD = "a" * 40
NEW = "b" * 40


class Hub:
    """A fake Hub, whose repositories are local folders."""

    def __init__(self, cache, repositories):
        self.cache = cache
        self.repositories = repositories
        self.main = OLD
        self.is_up = True

    def download(self, name, revision, allow_patterns, **options):
        if not self.is_up:
            pytest.fail(f"The Hub was asked for {name}.")
        folder = self.cache / name / "snapshots" / {None: self.main, "v1": OLD}.get(revision, revision)
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.repositories[name].iterdir():
            if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                shutil.copy(file, folder)
        return str(folder)


@pytest.fixture
def remote(checkpoint, tmp_path, monkeypatch):
    remote = Hub(tmp_path / "hub", {"Owner/Tiny": checkpoint})
    monkeypatch.setattr(hub, "snapshot_download", remote.download)
    monkeypatch.setenv("AD_CACHE_DIR", str(tmp_path / "cache"))
    return remote


def test_a_tag_pins_the_commit_and_fetches_no_weights(remote):
    llm = LLM.from_pretrained("Owner/Tiny")
    assert (str(llm.tag), llm.llm_type) == (f"pt-owner-tiny:{OLD}", "Owner-Tiny")
    assert not list(remote.cache.rglob("*.safetensors"))
    remote.main = NEW
    assert llm.import_model().path.endswith(OLD)
    assert LLM.from_pretrained("Owner/Tiny", "v1").tag.version == OLD


def test_after_an_import_a_start_asks_the_hub_nothing(remote, checkpoint, tmp_path):
    remote.repositories["Owner/lora"] = adapters.save(tmp_path / "lora", checkpoint)
    options = {"adapter_map": {"Owner/lora": "tuned"}, "max_new_tokens": 8}
    stored = LLM.from_pretrained("Owner/Tiny", **options).ensure_model_id_exists()
    remote.is_up = False
    with LLM.from_pretrained("Owner/Tiny", **options) as llm:
        assert llm.ensure_model_id_exists() == stored
        assert llm("Hello") != llm("Hello", adapter_name="tuned")
        assert llm.tokenizer.eos_token == "</s>"
    assert LLM.from_pretrained("Owner/Tiny", stored.tag.version).ensure_model_id_exists() == stored


def test_only_import_model_follows_the_hub(remote):
    LLM.from_pretrained("Owner/Tiny").import_model()
    remote.main = NEW
    assert LLM.from_pretrained("Owner/Tiny").ensure_model_id_exists().tag.version == OLD
    assert LLM.from_pretrained("Owner/Tiny").import_model().tag.version == NEW
    assert LLM.from_pretrained("Owner/Tiny").tag.version == NEW


def test_files_that_have_gone_are_fetched_again(remote):
    LLM.from_pretrained("Owner/Tiny").import_model()
    shutil.rmtree(remote.cache)
    LLM.from_pretrained("Owner/Tiny").ensure_model_id_exists()
    assert list(remote.cache.rglob("*.safetensors"))


def test_a_store_that_cannot_be_written(remote, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(CheckpointError, match="Set cache_dir"):
        LLM.from_pretrained("Owner/Tiny").import_model()


def test_the_tag_of_a_folder_follows_its_content(checkpoint, editable_checkpoint):
    original = LLM.from_pretrained(checkpoint).tag.version
    (editable_checkpoint / ".DS_Store").touch()
    stored = LLM.from_pretrained(editable_checkpoint).import_model()
    assert (str(stored.tag), stored.path) == (f"pt-model:{original}", str(editable_checkpoint))
    weights = editable_checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert LLM.from_pretrained(editable_checkpoint).tag.version != original
    assert LLM.from_pretrained(editable_checkpoint, "v2").tag.version == "v2"


def test_a_folder_without_weights_is_not_imported(editable_checkpoint):
    (editable_checkpoint / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"no model\.safetensors"):
        LLM.from_pretrained(editable_checkpoint).import_model()
