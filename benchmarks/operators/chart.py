"""Draws the results of the layers' benchmark."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = "#1f6feb", "#e8912d"


def draw(ratios: Mapping[str, Mapping[str, Mapping[str, float]]], path: Path) -> None:
    """Write a bar chart of `ratios`, which are keyed by set, then data type, then layer."""
    figure = Figure(figsize=(4.2 * len(ratios), 4), layout="constrained")
    panels = figure.subplots(1, len(ratios), sharex=True, squeeze=False)[0]
    for axes, (title, by_type) in zip(panels, ratios.items(), strict=True):
        for side, (dtype, by_layer) in enumerate(by_type.items()):
            places = [row + 0.4 * side - 0.2 for row in range(len(by_layer))]
            bars = axes.barh(
                places, list(by_layer.values()), 0.38, color=_COLOURS[side], label=dtype
            )
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
            axes.set_yticks(range(len(by_layer)), list(by_layer))
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.set_title(title)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].legend(frameon=False)
    figure.supxlabel("The fastest peer's time over packwell's, on one thread", fontsize=10)
    figure.savefig(path, dpi=90)
