"""Plots a benchmark's report: the speed-ups, overall and by category, and the time of each stage of a step."""

from pathlib import Path
from typing import Any

from decode.eval.bench.stage_timer import STAGES
from decode.eval.bench.tables import Report, rows_of, title
from spec_common.atomic_io import atomic_file
from spec_common.console import printable


def plot(report: Report, path: Path) -> None:
    from matplotlib import rc_context  # It is slow to import, and most runs draw no plot.
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "text.usetex": False}):  # A name may contain dollar signs.
        figure = Figure(figsize=(15, 2.5 + 0.4 * len(rows_of(report))), layout="constrained")
        figure.suptitle(drawable(title(report)))
        overall, by_category, steps = figure.subplots(1, 3, sharey=True, width_ratios=(3, 4, 3))
        _draw_overall(overall, report)
        _draw_categories(by_category, report)
        _draw_stages(steps, report)
        with atomic_file(path) as pending:
            figure.savefig(pending, format=path.suffix[1:].lower(), dpi=130)


def drawable(text: str) -> str:
    """Spells out the characters that matplotlib's fonts lack, which it would draw as empty boxes."""
    from matplotlib import rcParams
    from matplotlib.font_manager import FontProperties, findfont, get_font

    in_fonts: set[int] = set()
    for family in rcParams["font.family"]:
        in_fonts.update(get_font(findfont(FontProperties(family=[family]))).get_charmap())
    return "".join(char if ord(char) in in_fonts else ascii(char)[1:-1] for char in printable(text))


def _draw_overall(axes: Any, report: Report) -> None:
    rows = rows_of(report)
    for index, row in enumerate(rows):
        low, high = row["speedup_interval"] or [row["speedup"]] * 2
        axes.barh(index, row["speedup"], color="tab:blue" if row in report["drafters"] else "silver")
        axes.hlines(index, low, high, color="black")
        axes.text(high, index, f" {row['speedup']:.2f}x", va="center")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_yticks(range(len(rows)), [drawable(row["name"]) for row in rows])
    axes.set(xlabel="Speed against plain decoding, with a 95% interval", ylim=(len(rows) - 0.5, -0.5))
    axes.margins(x=0.2)


def _draw_categories(axes: Any, report: Report) -> None:
    speedups = [list(row["speedup_by_category"].values()) for row in rows_of(report)]
    axes.imshow(speedups, cmap="RdBu", norm="log", vmin=1 / 8, vmax=8, aspect="auto")  # A speed-up of 1 is white.
    for index, row in enumerate(speedups):
        for column, speedup in enumerate(row):
            axes.text(column, index, f"{speedup:.2f}", ha="center", va="center")
    categories = [drawable(name) for name in report["plain"]["speedup_by_category"]]
    axes.set_xticks(range(len(categories)), categories, rotation=30, ha="right")


def _draw_stages(axes: Any, report: Report) -> None:
    timed = {index: row["stage_seconds"] for index, row in enumerate(rows_of(report)) if row.get("stage_seconds")}
    for stage_index, stage in enumerate(STAGES if timed else ()):
        starts = [1e3 * sum(seconds[name] for name in STAGES[:stage_index]) for seconds in timed.values()]
        axes.barh(list(timed), [1e3 * seconds[stage] for seconds in timed.values()], left=starts, label=stage)
    if report["limit"]:
        axes.axvline(1e3 * report["limit"]["step_seconds"], color="black", linestyle=":", label="bandwidth limit")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set(xlabel="Milliseconds in a step")
