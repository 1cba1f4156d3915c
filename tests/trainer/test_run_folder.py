"""The run's folder as the second of two ranks finds it."""

import json
from datetime import datetime

import torch.distributed as dist

from trainer.ranks import Ranks
from trainer.run_folder import RunFolder


def second_rank(leader_says):
    store = dist.HashStore()
    store.set("gather/1/0", json.dumps(leader_says))
    return Ranks(1, 2, store=store)


def test_every_rank_takes_the_leader_s_start_time(tmp_path):
    assert RunFolder(tmp_path).start_time(second_rank("2024-03-24T23:59:59"), True) == datetime(2024, 3, 24, 23, 59, 59)
    assert not list(tmp_path.iterdir())
