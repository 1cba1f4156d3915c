"""Runs as one of several ranks, and saves what each sharded model computes. The test compares that with one rank's."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from decode.core.tree import Tree
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from decode.model.single_sequence import SingleSequenceRunner
from spec_common.errors import InputError

LENGTHS = [13, 7]


@torch.no_grad()
def observe(folder, mesh=None, **options):
    """Loads a target, scores a tree, commits a branch, takes another step, and reads two texts as training does."""
    target = load_target(ModelCheckpoint(folder, tensor_parallel=mesh, **options))
    tokens = torch.arange(sum(LENGTHS)) * 37 % 290 + 5
    runner = SingleSequenceRunner(target, tokens[:11].tolist(), room=8)
    depths = torch.tensor([[0, 1, 2, 1, 2]])
    in_tree = runner.score(Tree(tokens[None, 11:16], torch.tensor([[0, 0, 1, 0, 3]]), depths, depths * 0.0, 2))
    runner.commit([0, 3, 4])
    taps = [1, target.num_layers]
    return {
        "results": {
            "tree": in_tree,
            "next": target.logits(runner.extend(tokens[None, 16:18])),
            "read": target.read(tokens, LENGTHS, taps),
            "fused read": target.read(tokens, LENGTHS, taps, fused=True),
            "output matrix": target.output_matrix,
        },
        "identity": [target.weights_hash, repr(target.source.spec), bool(target.fused)],
        "weight bytes": target.weight_bytes,
        "kv heads": [layer.heads for layer in target.kv_layers],
        "recurrent channels": [mixer.shape.channels for mixer in target.recurrent.mixers],
    }


def main(folder, rank, size):
    dist.init_process_group("gloo", init_method=f"file://{folder / 'rendezvous'}", rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    cases = json.loads((folder / "cases.json").read_text())
    torch.save({name: observe(mesh=mesh, **case) for name, case in cases.items()}, folder / f"rank{rank}.pt")
    try:
        observe(folder / f"only on rank {rank}", mesh)
    except InputError as error:
        (folder / f"refusal{rank}.txt").write_text(str(error))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
