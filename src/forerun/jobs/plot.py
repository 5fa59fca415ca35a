"""Draws the report of `forerun bench`."""

import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun.errors import ArgumentError

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ArgumentError(f"The plot's name must end in one of {', '.join(_FORMATS)}; {path} does not.")
    if not path.parent.is_dir() or path.is_dir():
        raise ArgumentError(f"Cannot write the plot {path}: name a file in a folder that exists.")
    if not importlib.util.find_spec("matplotlib"):
        raise ArgumentError("--plot needs Matplotlib. Install it: pip install 'forerun[plot]'.")


def plot(report: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 4), layout="constrained")
    speed, cost = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    types = report["types"]
    bars = speed.barh([row["spec_type"] for row in types], [row["tokens_per_second"] for row in types])
    speed.bar_label(bars, [f"{row['speed_up']:.2f}x" for row in types], padding=3)
    speed.margins(x=0.15)
    speed.invert_yaxis()
    speed.set(title="Generation", xlabel="Tokens per second")
    cost.plot(list(report["cost_curve"]), list(report["cost_curve"].values()), marker="o")
    cost.set(title="Cost of a pass", xlabel="Rows", ylabel="One-row passes", ylim=0, xticks=list(report["cost_curve"]))
    figure.savefig(path, dpi=150)
