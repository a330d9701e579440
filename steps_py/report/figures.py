"""Plots the report's figures. Each function returns the bytes of an SVG file."""

import math
import warnings
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from steps_py.report.caveats import format_marks
from steps_py.report.results import ScoredSystem, list_set_names
from steps_py.scoring.significance import compute_rate_interval

# Labels are literal text in the browser's fonts, and the output is deterministic.
matplotlib.rcParams.update(
    {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "senone", "font.size": 9}
)
FIGURE = "figure.svg"
"""The figure of an appendix, beside its summary."""
_WIDTH_INCHES = 8.5
_COLOURS = ("#2a6fb0", "#d0731d", "#3a8f4f", "#8a5aa8", "#777777")


def _create_figure(height: float) -> Figure:
    return Figure((_WIDTH_INCHES, height), layout="constrained")


def _render_svg(figure: Figure) -> bytes:
    content = BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="svg", metadata={"Date": None})
    return content.getvalue()


def plot_error_rates(systems: Mapping[str, ScoredSystem], measure: str) -> bytes:
    set_names = list_set_names(systems.values())
    figure = _create_figure(1 + 0.17 * max(2, len(set_names)) * len(systems))
    axes = figure.subplots()
    for set_index, (set_name, colour) in enumerate(zip(set_names, cycle(_COLOURS))):
        offset = 0.7 * ((set_index + 0.5) / len(set_names) - 0.5)
        points = {
            row_index + offset: system
            for row_index, system in enumerate(systems.values())
            if set_name in system.sets
        }
        rates = [system.sets[set_name].total.percent for system in points.values()]
        axes.plot(rates, list(points), "o", color=colour, label=set_name, markersize=4)
        for (row, system), rate in zip(points.items(), rates, strict=True):
            by_utterance = system.sets[set_name].by_utterance
            interval = (
                compute_rate_interval(by_utterance.values()) if by_utterance else [rate, rate]
            )
            axes.plot(interval, [row, row], color=colour)
            if marks := format_marks(system.caveats[set_name]):
                axes.text(interval[1], row, f"  {marks}", color=colour, va="center")
    axes.set_yticks(range(len(systems)), list(systems))
    axes.set(xlabel=f"{measure} in percent, with 95% intervals", ylim=(len(systems) - 0.4, -0.6))
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside upper right", ncols=len(set_names), frameon=False)
    return _render_svg(figure)


def plot_learning_curves(histories: Mapping[str, Sequence[Mapping[str, Any]]]) -> bytes:
    column_count = 3
    row_count = math.ceil(len(histories) / column_count)
    figure = _create_figure(0.3 + 2.1 * row_count)
    lines = {}
    for subplot_index, (name, history) in enumerate(histories.items(), 1):
        axes = figure.add_subplot(
            row_count, column_count, subplot_index, title=name, xlabel="epoch"
        )
        for split, colour in zip(("training", "held_out"), _COLOURS, strict=False):
            # An untrained network's loss would flatten the rest of the curve.
            entries = [
                entry
                for entry in history
                if entry.get(split) and (entry["epoch"] or len(history) < 5)
            ]
            epochs = [entry["epoch"] for entry in entries]
            losses = [entry[split]["loss"] for entry in entries]
            (lines[split.replace("_", "-")],) = axes.plot(epochs, losses, ".-", color=colour)
        axes.locator_params("x", integer=True)
    figure.legend(lines.values(), lines, loc="outside upper right", ncols=2, frameon=False)
    figure.supylabel("loss per frame")
    return _render_svg(figure)


def plot_filters(weights: np.ndarray) -> bytes:
    """Plot one image for each unit. `weights` has shape (units, frames, dimensions)."""
    figure = _create_figure(3.6)
    for subplot_index, unit in enumerate(weights, 1):
        axes = figure.add_subplot(
            2, math.ceil(len(weights) / 2), subplot_index, xticks=[], yticks=[]
        )
        limit = np.abs(unit).max()
        axes.imshow(unit.T, "RdBu_r", vmin=-limit, vmax=limit, origin="lower", aspect="auto")
    figure.supxlabel("frames of the window")
    figure.supylabel("feature dimensions")
    return _render_svg(figure)


def plot_posteriorgram(
    posteriors: np.ndarray, alignment: np.ndarray, phones: Sequence[str]
) -> bytes:
    """Plot `posteriors`, of shape (frames, phones). `alignment` has each frame's phone index."""
    figure = _create_figure(1 + 0.15 * len(phones))
    axes = figure.subplots()
    image = axes.imshow(posteriors.T, "Greys", vmin=0, vmax=1, aspect="auto", interpolation="none")
    starts = np.flatnonzero(np.diff(alignment, prepend=-1))
    lengths = np.diff(starts, append=len(alignment))
    axes.barh(alignment[starts], lengths, 1, starts - 0.5, fill=False, edgecolor=_COLOURS[1])
    axes.set_yticks(range(len(phones)), phones, fontsize=7)
    axes.set_xlabel("frame; the boxes are the alignment")
    figure.colorbar(image, label="posterior", aspect=40)
    return _render_svg(figure)
