"""Tells whether more data, more steps or a larger draft vocabulary would improve a head."""

import math
from pathlib import Path
from statistics import fmean

from torch import Tensor

from heads import Head
from heads.vocabulary import missing_tokens
from spec_common.console import log
from trainer.config.multi_head import chart
from trainer.run_dir import Curves

FINAL_SHARE = 0.15  # The final training loss is the mean over this last share of the logged steps.
# A head has memorised its data if its training loss is below this share of its held-out loss.
MEMORISED_LOSS_RATIO = 0.7
LOW_COVERAGE = 0.9
LOW_TRAINING_COVERAGE = 0.97  # It is higher, because the tokens that the training replies lack are known.
VOCABULARY_STEP = 1024


def next_steps(curves: Curves, name: str, is_timed: bool = False) -> list[str]:
    """Returns advice for the head `name`. There is none if its run did not log a held-out loss."""
    training = _values(curves, name, "train/loss")
    held_out = _values(curves, name, "val/loss")
    if not (training and held_out):
        return []
    final_loss = fmean(training[-max(1, round(FINAL_SHARE * len(training))) :])
    losses = f"The loss is {final_loss:.2f} in training and {held_out[-1]:.2f} held out"
    if final_loss < MEMORISED_LOSS_RATIO * held_out[-1]:
        remedy = "add data, or raise minutes" if is_timed else "add data, or raise data.chats"
        advice = [f"{losses}, so the head is memorising. More steps would not help: {remedy}."]
    else:
        remedy = "Raise minutes" if is_timed else "Raise train.epochs, and add --resume"
        advice = [f"{losses}, so more steps would still help, and so would more data. {remedy}."]
    return advice + coverage_advice(curves, name)


def coverage_advice(curves: Curves, name: str) -> list[str]:
    coverage = _values(curves, name, "val/vocabulary_coverage")
    if not coverage or coverage[-1] >= LOW_COVERAGE:
        return []
    return [
        f"The draft vocabulary covers only {coverage[-1]:.0%} of the held-out replies. Raise head.draft_vocab_size."
    ]


def warn_of_low_coverage(name: str, head: Head, token_counts: Tensor, extended_head: Path | None) -> None:
    """Warns if a trained head cannot draft enough of the replies, and names a size that would cover them all.

    `extended_head` is the head's folder if its run is being extended, and so cannot change that size.
    """
    missing = missing_tokens(head, token_counts)
    coverage = 1 - float(token_counts[missing].sum() / token_counts.sum())
    if coverage >= LOW_TRAINING_COVERAGE:
        return
    rounded_up = math.ceil((len(head.d2t) + len(missing)) / VOCABULARY_STEP) * VOCABULARY_STEP
    prefix = f"--heads.{name}." if name else "--"
    flags = f"{prefix}head.draft_vocab_size {rounded_up}"
    if extended_head:
        flags = f"{prefix}train.warm_start {extended_head} {flags}"
    owner = f" of {name}" if name else ""
    log.print(
        f"The draft vocabulary{owner} covers only {coverage:.1%} of these replies, so it cannot draft "
        f"the rest. To add the {len(missing):,} tokens that it lacks, start a run with {flags}."
    )


def _values(curves: Curves, name: str, key: str) -> list[float]:
    return [value for _, value in sorted(curves.get(chart(name, key), {}).items())]
