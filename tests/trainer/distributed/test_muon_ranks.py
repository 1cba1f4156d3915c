"""Tests, on three real CPU ranks, that dealing Muon's matrices out shares the work and changes no weight."""

import math
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.processes import started
from trainer.distributed.collectives import Ranks
from trainer.training import optimizer

RANKS = 3
STEPS = 4
# The last round has one matrix, several need padding, and the last rank holds no part of the smallest.
SHAPES = [(8, 25), (26, 8), (2, 2), (3, 7, 5), (12, 12), (5, 11), (16, 4)]


def train(ranks, dtype):
    """Returns the whole weights. It shards them as ZeRO does, and like ZeRO it steps one group at a time."""
    torch.manual_seed(0)
    groups = []
    for number, shape in enumerate(map(torch.Size, SHAPES)):
        shard = torch.zeros(math.ceil(shape.numel() / ranks.count))
        settings = {"rule": "muon", "lr": 0.1, "momentum": 0.9, "muon_rows": 4 if number % 2 else None, "head": ""}
        groups.append({"params": [shard], "key": number, "shape": shape, **settings})
    muon = optimizer.Muon(groups, ranks, dtype, lambda _: None)
    muon.gradient_scales = {"": 0.3}
    for _ in range(STEPS):
        unpadded = {}
        for group in groups:
            (shard,) = group["params"]
            gradient = torch.randn(group["shape"].numel())
            shard.grad = ranks.shard(gradient, shard).clone()
            part = gradient[ranks.rank * len(shard) :][: len(shard)]
            unpadded[shard] = part if len(part) else None
        muon.param_groups = groups
        if ranks.count > 1:
            muon.deal_out(unpadded.get)
        for group in groups:
            muon.param_groups = [group]
            muon.step()
    return [ranks.unshard(group["params"][0], group["shape"]) for group in groups]


def run_rank(rank, folder):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=RANKS)
    ranks = Ranks(rank, RANKS, torch.device("cpu"))
    weights = {torch.bfloat16: train(ranks, torch.bfloat16)}
    orthogonalised = []
    original = optimizer.orthogonalise_strips

    def counted(matrix, *options):
        orthogonalised.append(tuple(matrix.shape))
        return original(matrix, *options)

    optimizer.orthogonalise_strips = counted
    weights[torch.float32] = train(ranks, torch.float32)
    torch.save((weights, orthogonalised), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_each_matrix_is_orthogonalised_on_one_rank_and_the_weights_are_those_of_one_process(tmp_path):
    with started("-m", "tests.trainer.distributed.test_muon_ranks", tmp_path) as process:
        status, text = process.finish()
    assert status == 0, text
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in range(RANKS)]
    for dtype in (torch.float32, torch.bfloat16):
        alone = train(Ranks(), dtype)
        for weights, _ in results:
            torch.testing.assert_close(weights[dtype], alone, atol=0, rtol=0)

    after_first_step = [shapes[len(SHAPES) :] for _, shapes in results]
    assert sum(map(Counter, after_first_step), Counter()) == dict.fromkeys(SHAPES, STEPS - 1)
    assert [len(shapes) / (STEPS - 1) for shapes in after_first_step] == [3, 2, 2]


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
