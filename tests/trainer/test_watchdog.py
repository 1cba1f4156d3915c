import torch.distributed as dist

from trainer.ranks import Ranks
from trainer.watchdog import POLL_SECONDS, SILENCE_SECONDS, Pulse


def test_only_an_unbroken_silence_counts_as_a_death():
    store, patience = dist.HashStore(), int(SILENCE_SECONDS / POLL_SECONDS)
    first, last = (Pulse(store, Ranks(rank, 3)) for rank in (0, 2))
    for _ in range(3):
        first.beat()
        for _ in range(patience + 1):
            last.beat()
            assert not last.neighbour_is_gone
    last.beat()
    assert last.neighbour_is_gone and last.neighbour == 0
