"""Prints what a finished run achieved, and what to do next."""

import json
from dataclasses import asdict
from pathlib import Path

from heads.formats.native import read_config
from spec_common.console import out, print_report
from spec_common.data.template_kwargs import trained_with
from trainer.config.multi_head import MultiHeadConfig
from trainer.reporting import native_mtp, results
from trainer.reporting.advice import coverage_advice, next_steps
from trainer.reporting.gain import figures, gain_of, remedy, verdict
from trainer.reporting.model_card import generate_command
from trainer.run_dir import RunDir


def summarise(multi_head: MultiHeadConfig, run: RunDir) -> Path:
    """Prints the results, and returns the folder of the fastest head.

    It ends with a command that uses that head, unless the head is not clearly better than the one it started as.
    """
    saved = json.loads(run.results.read_bytes())
    rows = saved["heads"]
    fastest = rows[0]
    out.print(f"The report is in {run.report}.")
    if len(rows) > 1:
        print_report(results.table(rows))
        out.print(f"The plot is in {run.plot}. The fastest here is {fastest['name']}.")
    recommended, uses_ngram, speedup = results.fastest_way(rows)
    name = recommended["name"]
    gain = gain_of(recommended)
    has_gained = gain is None or gain.is_clear
    curves = run.read_curves()
    is_timed = bool(multi_head.shared.minutes)
    advice = next_steps(curves, name, is_timed) if has_gained else coverage_advice(curves, name)
    for sentence in [*advice, *native_mtp.comparison(saved.get("mtp", ()), speedup)]:
        out.print(sentence)
    for row in sorted(rows, key=lambda row: row is recommended):  # That one comes last, beside its command.
        _print_gain(row)
    if gain and not has_gained:
        out.print(remedy(gain))
    else:
        out.print(
            f"Acceptance length {recommended['acceptance_length']:.3f} on {multi_head.shared.validation.prompts} "
            f"held-out prompts, and {speedup:.2f} times plain decoding's speed{' with n-grams' if uses_ngram else ''}. "
            "Use the head with:"
        )
        out.print(f"  {_command(multi_head, run.head(name), uses_ngram)}")
    return run.head(fastest["name"])


def _print_gain(row: results.Row) -> None:
    gain = gain_of(row)
    if gain:
        label = f"{row['name']}: " if row["name"] else ""
        out.print(f"{label}{figures(gain)}")
        out.print(f"{label}{verdict(gain)}")


def _command(multi_head: MultiHeadConfig, head: Path, uses_ngram: bool) -> str:
    config = read_config(str(head))
    target = asdict(multi_head.shared.target)
    if target["revision"]:
        target["revision"] = config["target"]["commit"]
    drafter = f"{head}{'+ngram' if uses_ngram else ''}"
    return generate_command(target, drafter, trained_with(config.get("training")))
