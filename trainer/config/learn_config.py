"""Defines the `learn` section, which only the command of that name reads."""

from typing import Annotated

from spec_common.typed_config import NonNegative, Positive, Range, config


@config(prefix="learn.")
class LearnConfig:
    """Sets how a head learns from a recording.

    Args:
        passes: How many tokens are trained on for each token that is recorded. When they are done, the learner waits
            for more requests, since further passes would only memorise these.
        recent: How many of the latest requests most of each batch is drawn from.
        reservoir: How many requests are kept as an even sample of all that were ever recorded.
        old_share: The share of each batch that is drawn from the reservoir, against forgetting.
        average_steps: A candidate is a moving average of the weights over about this many steps. That does for a
            constant learning rate what its decay does in `fit`.
        held_out: How many of the newest requests are kept from training, to judge candidates on. Newer requests
            release them. A candidate is judged each time that they have all been replaced.
        min_gain: A candidate is published if its acceptance length is higher than the serving head's by this share,
            and the 95% interval of that gain lies above 0.
        memory_gib: Host memory for the target's hidden states. Those that do not fit are computed again when needed.
    """

    passes: Positive[float] = 3.0
    recent: Positive[int] = 128
    reservoir: Positive[int] = 4096
    old_share: Annotated[float, Range(ge=0, le=1)] = 0.25
    average_steps: Positive[int] = 12
    held_out: Annotated[int, Range(ge=8)] = 32
    min_gain: NonNegative[float] = 0.01
    memory_gib: NonNegative[float] = 4.0
