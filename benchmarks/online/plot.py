"""Plots acceptance length and speed against the number of requests served."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

LABELS = {"from-head": "from a trained head", "from-none": "from no head"}
STYLES = {"code": "-", "prose": "--"}


def plot(points: dict[str, list[dict[str, Any]]], shift_at: int, path: Path) -> None:
    """Takes each case's points. A point has `requests`, and figures by task under `acceptance` and `speedup`."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    titles = {"acceptance": "Acceptance length", "speedup": "Speed against plain decoding"}
    for axes, (measure, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for colour, (case, own) in enumerate(points.items()):
            for task, style in STYLES.items():
                line = {point["requests"]: point[measure][task] for point in own if task in point[measure]}
                if line:
                    label = f"{task}, {LABELS[case]}"
                    axes.plot(list(line), list(line.values()), f"C{colour}o{style}", markersize=3, label=label)
        axes.axvline(shift_at, color="grey", linestyle=":", label="traffic shifts from code to prose")
        axes.set(xlabel="Requests served", title=title)
        axes.spines[["top", "right"]].set_visible(False)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False, fontsize="small")
    figure.savefig(path)
