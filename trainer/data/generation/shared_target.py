"""Runs engines over a target that a group of ranks shares. The group's first rank drives them, and the rest follow."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from decode.model.target import Target
from decode.parallel.leader import follow, leading
from trainer.data.generation.local import LocalReplyGenerator
from trainer.data.generation.shard_generator import Job
from trainer.distributed.collectives import Ranks

Result = TypeVar("Result")


def on_first_rank(target: Target, work: Callable[[], Result]) -> Result | None:
    """Does work that runs engines, and returns its result on the group's first rank. The whole group must call it."""
    shard = target.source.shard
    if shard is None:
        return work()
    if shard.rank > 0:
        follow(target)
        return None
    with leading(target):
        return work()


class GroupReplyGenerator:
    """Implements `ReplyGenerator` for a sharded target. All ranks must call it, and only a group's first has jobs."""

    def __init__(self, local: LocalReplyGenerator, ranks: Ranks) -> None:
        self.local = local
        self.ranks = ranks

    def __call__(self, jobs: Iterable[Job]) -> Iterator[tuple[Any, list[int]]]:
        waiting = iter(jobs)
        first = list(islice(waiting, 1))
        # Loading a rounded copy of the target takes the whole group, and is wasted if there is nothing to generate.
        if not any(self.ranks.gather(bool(first))):
            return
        target = self.local.load()
        if not self.ranks.leads_group:
            follow(target)
            return
        with leading(target):
            yield from self.local(chain(first, waiting))
