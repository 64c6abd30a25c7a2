import json
import sys
from xml.etree import ElementTree

import pytest
from PIL import Image

from autodeploy.cli.bench import Round, summary
from autodeploy.cli.bench_plot import Plot
from autodeploy.cli.main import main


@pytest.fixture
def bench(checkpoint, capsys):
    def run(*args, model=checkpoint, status=0):
        assert main(["bench", str(model), *map(str, args)]) == status
        return capsys.readouterr()

    return run


def rounds(*waits):
    """In each, every request waits as given for its first token, and a tenth of that for each later one."""
    return [Round(2 * max(each), [{"ttft": wait, "tpot": wait / 10} for wait in each]) for each in waits]


def test_latencies_are_over_all_requests_and_rates_are_of_the_median_round():
    assert summary(rounds([1, 2], [3, 50], [4, 5]), 20, 4) == {
        "concurrency": 2,
        "seconds": 10,
        "tokens_in_per_s": 4,
        "tokens_out_per_s": 0.8,
        "ttft_ms": 3500,
        "ttft_max_ms": 50_000,
        "tpot_ms": 350,
        "tpot_max_ms": 5000,
    }


def test_a_sweep_as_json_and_as_an_image(bench, tmp_path, caplog):
    flags = "--concurrency", 3, 1, 3, "--tokens", 20, 4, "--max-batch-size", 2
    figures = json.loads(bench(*flags, "--json", "--plot", tmp_path / "a.png").out)
    assert (figures["tokens_in"], figures["tokens_out"], figures["mode"]) == (20, 4, "graph")
    assert [row["concurrency"] for row in figures["sweep"]] == [1, 3]
    for row in figures["sweep"]:
        assert row["tokens_out_per_s"] == pytest.approx(row["concurrency"] * 4 / row["seconds"])
        assert 0 < row["ttft_ms"] <= row["ttft_max_ms"]
        assert 0 < row["tpot_ms"] <= row["tpot_max_ms"]
    assert "Only 2 requests run at once" in caplog.text
    with Image.open(tmp_path / "a.png") as image:
        assert image.convert("L").getextrema() == (0, 255)


def test_the_table_of_a_prefill_has_no_time_per_token(bench, tmp_path):
    title, heading, *lines = bench("--tokens", 8, 1, "--repeats", 1, "--plot", tmp_path / "a.SVG").out.splitlines()
    assert title.endswith("8 tokens in, 1 out")
    assert heading.split()[:3] == ["concurrency", "first", "token,"]
    assert [(line.split()[0], *line.split()[3:5]) for line in lines] == [(str(2**n), "-", "-") for n in range(6)]
    groups = [element.get("id", "") for element in ElementTree.parse(tmp_path / "a.SVG").iter()]
    assert sum(name.startswith("axes_") for name in groups) == 2


def test_the_plot_shows_the_figures(tmp_path):
    plot = Plot(str(tmp_path / "a.pdf"))
    plot.save(r"$\model$", [summary(rounds([1]), 8, 4), summary(rounds([2, 8]), 8, 4)])
    assert {axes.get_title(): [line.get_xydata().tolist() for line in axes.lines] for axes in plot.figure.axes} == {
        "Time to first token": [[[1, 1000], [2, 5000]], [[1, 1000], [2, 8000]]],
        "Time per later token": [[[1, 100], [2, 500]], [[1, 100], [2, 800]]],
        "Throughput": [[[1, 2], [2, 0.5]]],
    }


def test_a_plot_that_cannot_be_saved_is_rejected_before_the_model_is_opened(bench, tmp_path, monkeypatch):
    def error(name):
        return bench("--plot", tmp_path / name, model=tmp_path / "no model", status=1).err

    (tmp_path / "folder.png").mkdir()
    assert "must end in one of .png" in error("a.txt")
    assert "cannot be written" in error("absent/a.png")
    assert "cannot be written" in error("folder.png")
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "its extra [plot]" in error("a.png")


def test_a_workload_beyond_the_model_is_rejected(bench):
    assert "needs 513 tokens, and max_seq_len is 400" in bench("--tokens", 512, 1, status=1).err
