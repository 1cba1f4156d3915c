"""Changes the drafter or its weights between two steps, and drops what the engine has computed for the old one."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import replace

from decode.core.hardware import OUT_OF_MEMORY
from decode.drafters.base import Drafter
from decode.engine.engine import Engine
from decode.engine.engine_thread import EngineThread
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
        engine.runner.drop_graphs()  # They hold the addresses of the old weights.
        try:
            warm_up(engine.planner)
        except OUT_OF_MEMORY:  # The new weights are in use by now, and steps also run without graphs.
            logging.getLogger(__name__).warning("Memory ran out while graphs were captured, so steps may be slower.")


def replace_engine(engine_thread: EngineThread, drafter: Drafter) -> None:
    """Moves the requests to a new engine, for a drafter that needs another KV cache. It runs on the engine's thread.

    Both caches may not fit at once, so the old one is freed first. If the new engine cannot be built, the requests go
    on in one that has the old drafter.
    """
    old = engine_thread.engine
    assert old.pending_step is None
    _prefill_again(old)
    waiting = old.scheduler.waiting
    preemptions = old.scheduler.preemptions
    # Every request that the old engine has admitted, or is admitting on another thread, must fit in the new one.
    config = replace(old.config, min_context=old.context + len(old.target.prompt_suffix))

    def start(drafter: Drafter) -> None:
        engine = Engine(old.target, drafter, config)
        engine.scheduler.waiting.extend(waiting)
        engine.scheduler.preemptions = preemptions
        engine.num_steps_out_of_memory += old.num_steps_out_of_memory
        engine_thread.engine = engine

    old.free_memory()
    old.scheduler.waiting.extend(waiting)  # They can then be cancelled, should no engine start.
    try:
        start(drafter)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # The frames hold the new cache.
        try:
            start(old.drafter)
        except Exception:
            engine_thread.shutdown()
            raise
        raise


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
