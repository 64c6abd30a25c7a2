"""A write that the system refuses gives an error that names the folder, and leaves nothing."""

import re
import sys
from contextlib import nullcontext

import pytest

from autodeploy import CheckpointError
from autodeploy.cli.bench_plot import Plot
from autodeploy.cli.main import main
from autodeploy.store.folder import Folder
from tests.support.full_disk import room_for


def test_whichever_file_of_an_artifact_fills_the_disk(llm, tmp_path):
    path = llm.save(tmp_path / "artifact")
    files = Folder(path).files
    for summary in files.values():
        with pytest.raises(CheckpointError, match=re.escape(f"Cannot write the artifact {str(path)!r}")):  # noqa: SIM117
            with room_for(summary.bytes - 1):
                llm.save(path)
        assert list(tmp_path.iterdir()) == [path]
    assert all(Folder(path).checked(name) for name in files)


def test_build_checks_the_folder_before_it_loads_the_model(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["build", "no/such/model", "-o", str(tmp_path / "file/new/artifact")]) == 1
    assert f"in {str(tmp_path / 'file')!r} (Not a directory)" in capsys.readouterr().err


def test_a_full_standard_output_is_reported_once(checkpoint, llm, capsys, monkeypatch):
    monkeypatch.setattr("autodeploy.LLM", lambda **_: nullcontext(llm))
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:  # Closing it flushes it, as the exit does.
        patch.setattr(sys, "stdout", full)
        assert main(["embed", str(checkpoint), "Hi"]) == 1
    assert capsys.readouterr().err == "autodeploy: error: Cannot write to standard output (No space left on device).\n"


def test_no_half_of_a_plot_is_left(tmp_path):
    plot = Plot(str(tmp_path / "plot.png"))
    with pytest.raises(OSError, match=re.escape(str(tmp_path))), room_for(100):
        plot.save("Title", [{"concurrency": 1}])
    assert not list(tmp_path.iterdir())
