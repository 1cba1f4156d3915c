"""Training samples on disk: safetensors files of tokens, which are mapped rather than read."""

import hashlib
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from heads.errors import require
from heads.files import replacing

FORMAT_VERSION = 1


class Sample(NamedTuple):
    tokens: Tensor  # [T] int32
    supervised: Tensor  # [T] bool: the tokens that are labels

    @classmethod
    def of(cls, tokens: Sequence[int], supervised: Sequence[bool]) -> "Sample":
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(supervised, dtype=torch.bool))

    @property
    def key(self) -> bytes:
        """The same for samples that have the same features."""
        return hashlib.sha256(self.tokens.numpy().tobytes()).digest()


def write_shard(path: Path, samples: Sequence[Sample], key: str) -> None:
    """`key` stands for everything that decided the samples."""
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "supervised": torch.cat([sample.supervised for sample in samples]),
        "starts": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
    }
    with replacing(path) as draft:
        save_file(tensors, draft, {"format_version": str(FORMAT_VERSION), "key": key})


def is_current(path: Path, key: str) -> bool:
    """False for a shard that is missing, cut short, or made from something else."""
    try:
        with safe_open(path, "pt") as shard:
            metadata = shard.metadata() or {}
    except (OSError, SafetensorError):
        return False
    require(
        int(metadata.get("format_version", 0)) <= FORMAT_VERSION,
        f"{path} was written by a later release. Upgrade Headstart, or choose another --output.",
    )
    return metadata.get("key") == key


def read_shard(path: Path) -> Iterator[Sample]:
    shard = load_file(path)
    lengths = shard["starts"].diff().tolist()
    return map(Sample, shard["tokens"].split(lengths), shard["supervised"].split(lengths))
