"""Puts into words whether training improved a head that was already trained."""

from collections.abc import Mapping
from typing import Any

from decode.eval.acceptance import Gain
from decode.eval.bootstrap import MIN_SAMPLES


def gain_of(row: Mapping[str, Any]) -> Gain | None:
    """Returns the gain in a row of the results. A new head has none."""
    return Gain(**row["gain"]) if row.get("gain") else None


def figures(gain: Gain) -> str:
    """Returns a sentence with the acceptance lengths before and after."""
    if gain.interval is None:
        interval = f"; an interval needs {MIN_SAMPLES} held-out prompts"
    else:
        interval = ", with a 95% interval of {:+.3f} to {:+.3f}".format(*gain.interval)
    return (
        f"The acceptance length was {gain.before:.3f} before training, and {gain.after:.3f} at its best after. "
        f"The change is {gain.after - gain.before:+.3f}{interval}."
    )


def verdict(gain: Gain) -> str:
    if gain.is_clear:
        return "Training improved the head."
    if gain.after > gain.before:
        return (
            "Training gave no clear gain. The trained head was saved, but it may be no better than the starting head."
        )
    is_clear_loss = gain.interval is not None and gain.interval[1] < 0
    outcome = "made the head worse" if is_clear_loss else "did not improve the head"
    return f"Training {outcome}, so the saved head is the starting head, unchanged."


def remedy(gain: Gain) -> str:
    """Returns what to try after a gain that was not clear."""
    if gain.after > gain.before:
        return "Add data. To detect a smaller gain, start a new run with more validation.prompts."
    return "Add data, or start a new run with a lower train.lr."
