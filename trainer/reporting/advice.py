"""Tells from a finished run's curves whether more data or more steps would improve the head."""

from statistics import fmean

from trainer.config.multi_head import chart
from trainer.reporting.html_report import Curves

FINAL_SHARE = 0.15  # The final training loss is the mean over this last share of the logged steps.
# A head has memorised its data if its training loss is below this share of its held-out loss.
MEMORISED_LOSS_RATIO = 0.7
LOW_COVERAGE = 0.9


def next_steps(curves: Curves, name: str, is_timed: bool = False) -> list[str]:
    """Returns advice for the head `name`. There is none if its run did not log a held-out loss."""
    training, held_out, coverage = (
        [value for _, value in sorted(curves.get(chart(name, key), {}).items())]
        for key in ("train/loss", "val/loss", "val/vocabulary_coverage")
    )
    if not (training and held_out):
        return []
    final_loss = fmean(training[-max(1, round(FINAL_SHARE * len(training))) :])
    losses = f"The loss is {final_loss:.2f} in training and {held_out[-1]:.2f} held out"
    if final_loss < MEMORISED_LOSS_RATIO * held_out[-1]:
        remedy = "add data, or raise minutes" if is_timed else "add data, or raise data.chats"
        advice = [f"{losses}, so the head is memorising. More steps would not help: {remedy}."]
    else:
        key = "minutes" if is_timed else "train.epochs"
        advice = [f"{losses}, so more steps would still help, and so would more data. Raise {key}."]
    if coverage and coverage[-1] < LOW_COVERAGE:
        advice.append(
            f"The draft vocabulary covers only {coverage[-1]:.0%} of the held-out replies. Raise head.draft_vocab_size."
        )
    return advice
