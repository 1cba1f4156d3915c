"""Training samples on disk: safetensors files of tokens, from which a sample is read when its step comes."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from heads.errors import require
from heads.files import replacing

FORMAT_VERSION = 1
FIRST_LABEL = 2  # the first token that a head can be asked for is the third


class Sample(NamedTuple):
    tokens: Tensor  # [T] int32
    supervised: Tensor  # [T] bool: the tokens of replies

    @classmethod
    def of(cls, tokens: Sequence[int], supervised: Sequence[bool]) -> "Sample":
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(supervised, dtype=torch.bool))

    @property
    def is_label(self) -> Tensor:
        return self.supervised & (torch.arange(len(self.tokens)) >= FIRST_LABEL)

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
    with replacing(path) as pending:
        save_file(tensors, pending, {"format_version": str(FORMAT_VERSION), "key": key})


def stored_key(path: Path) -> str | None:
    """None for a shard that is missing or cut short."""
    try:
        with safe_open(path, "pt") as shard:
            metadata = shard.metadata() or {}
    except (OSError, SafetensorError):
        return None
    require(
        int(metadata.get("format_version", 0)) <= FORMAT_VERSION,
        f"{path} was written by a later release. Upgrade Headstart, or choose another --output.",
    )
    return metadata.get("key")


def read_shard(path: Path) -> Iterator[Sample]:
    shard = load_file(path)
    lengths = shard["starts"].diff().tolist()
    return map(Sample, shard["tokens"].split(lengths), shard["supervised"].split(lengths))


class Samples(Sequence[Sample]):
    """Those in some shards that have a label. Only four numbers for each stay in memory."""

    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths = paths
        self.shards, self.starts, self.lengths, self.labels = (array("i") for _ in range(4))
        self.label_counts = torch.zeros(vocab_size, dtype=torch.int64)  # by token
        digest = hashlib.sha256()
        for number, path in enumerate(paths):
            start = 0
            for sample in read_shard(path):
                if len(labels := sample.tokens[sample.is_label].long()):
                    self.shards.append(number)
                    self.starts.append(start)
                    self.lengths.append(len(sample.tokens))
                    self.labels.append(len(labels))
                    self.label_counts.index_add_(0, labels, torch.ones_like(labels))
                    digest.update(sample.key + sample.supervised.numpy().tobytes())
                start += len(sample.tokens)
        self.hash = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        with safe_open(self.paths[self.shards[index]], "pt") as shard:
            return Sample(*(shard.get_slice(field)[span].clone() for field in Sample._fields))
