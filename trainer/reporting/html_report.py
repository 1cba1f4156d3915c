"""A run's report: one HTML file that needs no network, for those without W&B."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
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
from trainer.reporting.results import Row
from trainer.run_dir import RunDir

TEMPLATE = Path(__file__).with_name("report.html")
SAMPLES = 3
Curves = dict[str, dict[int, float]]  # by chart, and then by step


def write_report(
    multi_head: MultiHeadConfig, target: Target, questions: Sequence[Question], run: RunDir, rows: Sequence[Row]
) -> None:
    curves, names = _curves(run.metrics), [row["name"] for row in rows]
    page = Environment(autoescape=True, undefined=StrictUndefined, finalize=lambda value: printable(str(value)))
    text = page.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        title=run.path.resolve().name,
        recipe=multi_head.shared,
        device=target.device.type,
        heads=[row | {"label": row["name"] or multi_head.shared.head.kind} for row in rows],
        loss=_plot(curves, names, "train/loss", "Training loss"),
        acceptance=_plot(curves, names, "val/acceptance_length", "Acceptance length, held out"),
        by_depth=_table(curves, names, "val/acceptance_at_depth_", "{:.0%}".format),
        by_category=_table(curves, names, "val/acceptance_in_", "{:.2f}".format),
        by_context=_table(curves, names, "val/acceptance_to_context_", "{:.2f}".format),
        samples=_samples(multi_head, target, questions[:SAMPLES], run.head(names[0])),
        keys=yaml.safe_dump(without_server(multi_head.as_dict()), sort_keys=False, allow_unicode=True),
    )
    write_text(run.report, text)


def _curves(path: Path) -> Curves:
    """Of the steps that a resumed run took again, the last stands."""
    curves: Curves = {}
    for line in path.read_text(encoding="utf-8").splitlines() if path.exists() else ():
        with suppress(ValueError, TypeError, AttributeError):  # a kill may have cut the line
            step, values = json.loads(line)
            for key, value in values.items():
                curves.setdefault(key, {})[step] = value
    return curves


def _plot(curves: Curves, names: Sequence[str], key: str, title: str) -> str:
    from matplotlib.figure import Figure  # slow to import

    figure, picture = Figure(figsize=(5.2, 3.3), metadata="constrained"), io.BytesIO()
    axes = figure.subplots()
    for name in names:
        points = sorted(curves.get(chart(name, key), {}).items())
        axes.plot([x for x, _ in points], [y for _, y in points], marker="o" * (len(points) < 12), label=name)
    axes.set(title=title, xlabel="Step")
    axes.spines[["top", "right"]].set_visible(False)
    if len(names) > 1:
        axes.legend(frameon=False, fontsize="small")
    figure.savefig(picture, format="svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def _table(curves: Curves, names: Sequence[str], prefix: str, shown: Callable[[float], str]) -> dict[str, list[str]]:
    """For each chart that begins with `prefix`, every head's figure at its best step."""
    table: dict[str, list[str]] = {}
    for column, name in enumerate(names):
        lengths = curves.get(chart(name, "val/acceptance_length"), {})
        best = max(lengths, key=lengths.__getitem__, default=None)
        for key, values in curves.items():
            if key.startswith(chart(name, prefix)) and best in values:
                table.setdefault(key.removeprefix(chart(name, prefix)), [""] * len(names))[column] = shown(values[best])
    return dict(sorted(table.items(), key=lambda item: item[0].zfill(9) if item[0].isdecimal() else item[0]))


def _samples(
    multi_head: MultiHeadConfig, target: Target, questions: Sequence[Question], head: Path
) -> list[dict[str, Any]]:
    params, prompts = multi_head.shared.validation.params, [question.prompt(target.source) for question in questions]
    drafter = HeadDecodingConfig(speculative_model=head).build(target.source.spec)
    engine = Engine(
        target, drafter, EngineConfig(max_batch_size=1, max_seq_len=max(map(len, prompts)) + params.max_tokens)
    )
    return [
        {"prompt": question.turns[0], "pieces": list(drafted_pieces(engine, engine.request(prompt, params)))}
        for question, prompt in zip(questions, prompts, strict=True)
    ]
