"""Draws the sweep of `autodeploy bench`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from autodeploy.errors import OptionError, describe

_FORMATS = (".png", ".svg", ".pdf")
# For each panel, its title and unit, and the label of each figure in it.
_PANELS = {
    ("Time to first token", "ms"): {"ttft_ms": "median", "ttft_max_ms": "slowest"},
    ("Time per later token", "ms"): {"tpot_ms": "median", "tpot_max_ms": "slowest"},
    ("Throughput", "tokens/s out"): {"tokens_out_per_s": "all requests"},
}


class Plot:
    """A chart of latency and throughput against concurrency.

    Construct it before the model loads, so that a plot that cannot be saved costs no measurement.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        if self.path.suffix.lower() not in _FORMATS:
            raise OptionError(f"--plot {path!r} must end in one of {', '.join(_FORMATS)}.")
        is_writable = os.access(self.path if self.path.exists() else self.path.parent, os.W_OK)
        if self.path.is_dir() or not self.path.parent.is_dir() or not is_writable:
            raise OptionError(f"--plot {path!r} cannot be written. Name a file in a folder that you may write to.")
        try:
            from matplotlib.figure import Figure  # Without pyplot it needs no display.
        except ImportError as error:
            message = f"--plot needs matplotlib ({describe(error)}). Install autodeploy with its extra [plot]."
            raise OptionError(message) from None
        self.figure = Figure(figsize=(12, 3.8), layout="constrained")

    def save(self, title: str, rows: list[dict[str, Any]]) -> None:
        """Draws the rows of `bench.summary` and writes the file. A panel whose figures are missing is left out."""
        levels = [row["concurrency"] for row in rows]
        panels = {names: curves for names, curves in _PANELS.items() if None not in map(rows[0].get, curves)}
        for number, ((name, unit), curves) in enumerate(panels.items(), 1):
            axes = self.figure.add_subplot(1, len(panels), number)
            for (key, label), style in zip(curves.items(), ("o-", ".--"), strict=False):
                axes.plot(levels, [row[key] for row in rows], style, label=label)
            axes.set(title=name, xlabel="Concurrent requests", ylabel=unit, xscale="log")
            axes.set_xticks(levels, map(str, levels))
            axes.set_ylim(0, 1.08 * max(row[key] for row in rows for key in curves))
            axes.minorticks_off()
            axes.grid(alpha=0.3)
            axes.legend()
        self.figure.suptitle(title, parse_math=False)  # A folder's name may hold dollar signs.
        try:
            self.figure.savefig(self.path, dpi=130)
        except OSError as error:
            with suppress(OSError):
                self.path.unlink()
            raise OSError(f"Cannot write the plot {str(self.path.absolute())!r} ({describe(error)}).") from None
