"""Tests that the death of one rank is detected, and reported once."""

import queue
import signal
import subprocess
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from spec_common.console import log
from trainer.distributed import children, watchdog
from trainer.distributed.collectives import Ranks
from trainer.distributed.watchdog import POLL_SECONDS, SILENCE_SECONDS, Heartbeat


def test_only_an_unbroken_silence_counts_as_a_death():
    store = dist.HashStore()
    max_missed = int(SILENCE_SECONDS / POLL_SECONDS)
    first, last = (Heartbeat(store, Ranks(rank, 3)) for rank in (0, 2))
    for _ in range(3):
        first.beat()
        for _ in range(max_missed + 1):
            last.beat()
            assert not last.neighbour_is_gone
    last.beat()
    assert last.neighbour_is_gone and last.neighbour == 0


@pytest.fixture
def exits(monkeypatch):
    """Collects the statuses with which the process would have exited."""
    statuses = queue.Queue()
    for module in (children, watchdog):
        monkeypatch.setattr(module, "os", SimpleNamespace(_exit=statuses.put))
    monkeypatch.setattr(log, "quiet", False)
    return statuses


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("kill -KILL $$", "Rank 2 was killed by SIGKILL, which most often means that the machine ran out of memory"),
        ("kill -TERM $$", "Rank 2 was killed by SIGTERM"),
        ("exit 3", "Rank 2 exited with status 3"),
    ],
)
def test_a_child_s_death_is_reported_once_and_ends_the_others(script, cause, exits, monkeypatch, capsys):
    monkeypatch.setattr(children, "REPORTING_SECONDS", 0)
    processes = [subprocess.Popen(["sleep", "60"]), subprocess.Popen(["sh", "-c", script])]
    with children.Children(processes).watching():
        assert exits.get(timeout=60) == 1
    assert processes[0].wait() == -signal.SIGKILL
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: {cause}")


class LostStore:
    def clone(self):
        return self

    def fail(self, *_):
        raise dist.DistNetworkError("Connection reset by peer")

    check = add = compare_set = fail


def test_rank_1_says_that_rank_0_is_gone(exits, capsys):
    for rank in (1, 2):
        watchdog.Watchdog(Ranks(rank, 3, store=LostStore()), prints_errors=False)._watch()
        assert exits.get_nowait() == 1
    assert capsys.readouterr().err == f"error: {watchdog.RANK_ZERO_IS_GONE}\n"
