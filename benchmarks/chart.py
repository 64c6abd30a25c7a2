"""Draws the README's chart from the lines that compare.py prints. Usage: chart.py RESULTS.jsonl CHART.svg"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ENGINES = {"autodeploy": "#1f6fb4", "llama.cpp": "#9aa0a6", "ik_llama.cpp": "#5f6368", "openvino": "#d9a441"}
TITLES = {"decode": "One request, decode", "prefill": "One request, prefill", "batch": "A batch of requests"}


def _cores_of(machine: str | None) -> str:
    """The part in brackets of a name such as "AMD EPYC (Zen 5), 2 cores"."""
    return (machine or "").partition("(")[2].partition(")")[0]


def main(results: str, chart: str, model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    rows = [row for row in map(json.loads, Path(results).read_text().splitlines()) if row["model"] == model]
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (workload, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        own = [row for row in rows if row["workload"] == workload]
        for shift, (engine, colour) in enumerate(ENGINES.items()):
            rates = {place + (shift - 1.5) * 0.22: row[engine] for place, row in enumerate(own) if engine in row}
            axes.bar_label(
                axes.bar(list(rates), list(rates.values()), 0.21, color=colour, label=engine), fmt="%.0f", size=6
            )
        labels = [f"{row['weights']}\n{_cores_of(row['machine'])}" for row in own]
        axes.set(title=title, xticks=range(len(own)), xticklabels=labels, yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"Tokens per second, {model.rpartition('/')[2]}")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(chart, metadata={"Date": None} if chart.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
