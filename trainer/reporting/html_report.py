"""Writes a run's report: one HTML file that needs neither a network nor W&B."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, StrictUndefined

from decode.drafters.head.configs import HeadDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.eval.drafted_text import drafted_pieces
from decode.eval.prompts import Question
from decode.model.target import Target
from spec_common.atomic_io import write_text
from spec_common.console import printable
from trainer.config.multi_head import MultiHeadConfig, chart, without_server
from trainer.reporting.gain import figures, gain_of, verdict
from trainer.reporting.results import Row
from trainer.run_dir import Curves, RunDir

TEMPLATE = Path(__file__).with_name("report.html")
SAMPLES = 3
MIN_POINTS_WITHOUT_MARKERS = 12


def write_report(
    multi_head: MultiHeadConfig,
    target: Target,
    questions: Sequence[Question],
    run: RunDir,
    rows: Sequence[Row],
    mtp_rows: Sequence[Row],
) -> None:
    curves = run.read_curves()
    names = [row["name"] for row in rows]
    page = Environment(autoescape=True, undefined=StrictUndefined, finalize=lambda value: printable(str(value)))
    text = page.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        title=run.path.resolve().name,
        recipe=multi_head.shared,
        device=target.device.type,
        heads=[
            row | {"label": row["name"] or multi_head.shared.head.kind, "comparison": _comparison(row)} for row in rows
        ],
        mtp_rows=mtp_rows,
        loss=_plot(curves, names, "Loss", "train/loss", "val/loss", "held out"),
        acceptance=_plot(
            curves,
            names,
            "Acceptance length, held out",
            "val/acceptance_length",
            "val/ngram_acceptance_length",
            "n-grams",
        ),
        coverage=_table(curves, names, "val/vocabulary_coverage", "{:.1%}".format).get("", [""] * len(names)),
        by_depth=_table(curves, names, "val/acceptance_at_depth_", "{:.0%}".format),
        by_category=_table(curves, names, "val/acceptance_in_", "{:.2f}".format),
        by_context=_table(curves, names, "val/acceptance_to_context_", "{:.2f}".format),
        samples=_samples(multi_head, target, questions[:SAMPLES], run.head(names[0])),
        keys=yaml.safe_dump(without_server(multi_head.as_dict()), sort_keys=False, allow_unicode=True),
    )
    write_text(run.report, text)


def _comparison(row: Row) -> dict[str, str] | None:
    """Returns the sentences that compare a head with the one that it started as."""
    gain = gain_of(row)
    if gain is None:
        return None
    coverage = f"The starting head's draft vocabulary covered {row['vocabulary_coverage_before']:.1%} of the replies."
    return {"verdict": verdict(gain), "figures": f"{figures(gain)} {coverage}"}


def _plot(curves: Curves, names: Sequence[str], title: str, key: str, dashed_key: str, dashed_label: str) -> str:
    """Returns a line chart of one metric as a data URL, with another beside it for comparison."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(figsize=(5.2, 3.3), layout="constrained")
    picture = io.BytesIO()
    axes = figure.subplots()
    for name in names:
        points = sorted(curves.get(chart(name, key), {}).items())
        marker = "o" if len(points) < MIN_POINTS_WITHOUT_MARKERS else ""
        (line,) = axes.plot([step for step, _ in points], [value for _, value in points], marker=marker, label=name)
        dashed = dict(sorted(curves.get(chart(name, dashed_key), {}).items()))
        label = dashed_label if name == names[-1] else None
        axes.plot(list(dashed), list(dashed.values()), linestyle="--", color=line.get_color(), label=label)
    axes.set(title=title, xlabel="Step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(picture, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _table(
    curves: Curves, names: Sequence[str], prefix: str, format_value: Callable[[float], str]
) -> dict[str, list[str]]:
    """Returns a row for each metric that begins with `prefix`, with every head's value at its best step."""
    table: dict[str, list[str]] = {}
    for column, name in enumerate(names):
        lengths = curves.get(chart(name, "val/acceptance_length"), {})
        best = max(lengths, key=lengths.__getitem__, default=None)
        for key, values in curves.items():
            if key.startswith(chart(name, prefix)) and best in values:
                cells = table.setdefault(key.removeprefix(chart(name, prefix)), [""] * len(names))
                cells[column] = format_value(values[best])
    return {label: table[label] for label in sorted(table, key=_sort_key)}


def _sort_key(label: str) -> str:
    """Pads numbers with zeros, so that they sort by value."""
    return label.zfill(9) if label.isdecimal() else label


def _samples(
    multi_head: MultiHeadConfig, target: Target, questions: Sequence[Question], head: Path
) -> list[dict[str, Any]]:
    """Generates a reply to each question, split into pieces that were drafted and pieces that were not."""
    params = multi_head.shared.validation.params
    prompts = [question.prompt(target.source) for question in questions]
    drafter = HeadDecodingConfig(speculative_model=head).build(target.source.spec)
    max_seq_len = max(map(len, prompts)) + params.max_tokens
    engine = Engine(target, drafter, EngineConfig(max_batch_size=1, max_seq_len=max_seq_len))
    return [
        {"prompt": question.turns[0], "pieces": list(drafted_pieces(engine, engine.request(prompt, params)))}
        for question, prompt in zip(questions, prompts, strict=True)
    ]
