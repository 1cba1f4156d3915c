"""Changes the drafter's weights between two steps, and drops what the engine has computed from the old ones."""

import logging
from collections.abc import Callable

from decode.engine.engine import OUT_OF_MEMORY, Engine
from decode.engine.warm_up import warm_up


def update_drafter(engine: Engine, change: Callable[[], None]) -> None:
    """Runs `change`, which must leave the drafter as it was if it raises. No step may be pending."""
    assert engine.pending_step is None
    change()
    if engine.runner.drafter_feed.is_buffered:
        _catch_up_again(engine)
    else:
        _prefill_again(engine)
    if engine.graphs:
        engine.graphs.drop_all()  # They hold the addresses of the old weights.
        try:
            warm_up(engine.planner)
        except OUT_OF_MEMORY:  # The new weights are in use by now, and steps also run without graphs.
            logging.getLogger(__name__).warning("Memory ran out while graphs were captured, so steps may be slower.")


def _catch_up_again(engine: Engine) -> None:
    """Lets the next drafts rebuild the drafter's KV cache from the hidden states that the pages hold."""
    engine.cache.pool.with_drafter_state.clear()
    for request in engine.scheduler.running:
        request.num_drafter_tokens = request.encoder_len


def _prefill_again(engine: Engine) -> None:
    """Sends the running requests back to the front of the queue, since only the target can give their hidden states."""
    scheduler = engine.scheduler
    for request in reversed(scheduler.running.copy()):
        scheduler.release(request)
        scheduler.waiting.appendleft(request)
    engine.cache.pool.evict_all()
