"""The run's folder as the second of two ranks finds it."""

import json
from datetime import datetime

import pytest
import torch.distributed as dist

from decode import InputError
from trainer.ranks import Ranks
from trainer.run_folder import RunFolder


def second_rank(leader_says):
    store = dist.HashStore()
    store.set("gather/1/0", json.dumps(leader_says))
    return Ranks(1, 2, store=store)


def test_every_rank_takes_the_leader_s_start_time(tmp_path):
    assert RunFolder(tmp_path).start_time(second_rank("2024-03-24T23:59:59"), True) == datetime(2024, 3, 24, 23, 59, 59)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("has_a_run", [False, True])
def test_a_folder_that_is_not_the_leader_s_is_refused(has_a_run, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    if has_a_run:
        RunFolder(tmp_path).check_shared(Ranks())
    with pytest.raises(InputError, match="a disk that all nodes share"):
        RunFolder(tmp_path).check_shared(second_rank("mark"))


def test_a_shared_folder_may_show_the_leader_s_mark_late(tmp_path, monkeypatch):
    run, contents = RunFolder(tmp_path), ["mark", "an earlier mark"]
    monkeypatch.setattr("time.sleep", lambda _: run.lock.write_text(contents.pop()))
    run.check_shared(second_rank("mark"))
    assert not contents
