"""Stores training samples in shards, which are safetensors files of tokens, and reads a sample when it is needed."""

import hashlib
import zlib
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spec_common.atomic_io import atomic_file
from spec_common.checksums import MISMATCH, DamagedFileError, load_tensors, save_tensors
from spec_common.console import log
from spec_common.errors import InputError, first_line, require

FORMAT_VERSION = 1
DTYPES = {"tokens": torch.int32, "supervised": torch.bool, "starts": torch.int64}
FIRST_LABEL = 2  # The first token that a head can predict is the third.


class Sample(NamedTuple):
    """Holds one training sequence and its loss mask."""

    tokens: Tensor  # [T] int32
    supervised: Tensor  # [T] bool: the tokens of replies

    @classmethod
    def of(cls, tokens: Sequence[int], supervised: Sequence[bool]) -> "Sample":
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.tensor(supervised, dtype=torch.bool))

    @classmethod
    def with_reply(cls, tokens: Sequence[int], prompt_length: int) -> "Sample":
        """Returns a sample in which all that follows the prompt is learnt."""
        return cls(torch.tensor(tokens, dtype=torch.int32), torch.arange(len(tokens)) >= prompt_length)

    @property
    def is_label(self) -> Tensor:
        return self.supervised & (torch.arange(len(self.tokens)) >= FIRST_LABEL)

    @property
    def key(self) -> bytes:
        """Returns a hash of the tokens, which is the same for samples that have the same hidden states."""
        return hashlib.sha256(self.tokens.numpy().tobytes()).digest()


def write_shard(path: Path, samples: Sequence[Sample], key: str) -> None:
    """Writes the samples with `key`, which identifies everything that they depend on."""
    tensors = {
        "tokens": torch.cat([sample.tokens for sample in samples]),
        "supervised": torch.cat([sample.supervised for sample in samples]),
        "starts": torch.tensor([0, *accumulate(len(sample.tokens) for sample in samples)]),
    }
    with atomic_file(path, tidy=False) as pending:
        save_tensors(pending, tensors, {"format_version": str(FORMAT_VERSION), "key": key})


def stored_key(path: Path) -> str | None:
    """Returns None for a shard that is missing or damaged, which the caller then writes again."""
    try:
        _, metadata = _load_shard(path)
    except FileNotFoundError:
        return None
    except DamagedFileError:
        log.print(f"{path} is damaged, and will be written again.")
        return None
    return metadata.get("key")


def read_shard(path: Path) -> Iterator[Sample]:
    try:
        shard, _ = _load_shard(path)
    except (FileNotFoundError, DamagedFileError) as error:
        raise _damaged_shard_error(path, first_line(error)) from error
    lengths = shard["starts"].diff().tolist()
    return map(Sample, shard["tokens"].split(lengths), shard["supervised"].split(lengths))


def _load_shard(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Checks the layout as well as the checksum, which a shard of the first release does not have."""
    shard, metadata = load_tensors(path)
    version = metadata.get("format_version", "0")
    if not version.isdecimal():
        raise DamagedFileError("its format version is not a number")
    require(
        int(version) <= FORMAT_VERSION,
        f"{path} was written by a later release. Upgrade Headstart, or choose another --output.",
    )
    if {name: tensor.dtype for name, tensor in shard.items()} != DTYPES:
        raise DamagedFileError("it does not hold the tensors of a shard")
    starts = shard["starts"].tolist()
    covers_tokens = starts[:1] == [0] and starts[-1:] == [len(shard["tokens"])]
    if starts != sorted(starts) or not covers_tokens:
        raise DamagedFileError("its samples do not add up to its tokens")
    return shard, metadata


def _damaged_shard_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it, and add --resume to have it written again.")


def _sample_checksum(sample: Sample) -> int:
    return zlib.crc32(sample.tokens.numpy().tobytes() + sample.supervised.numpy().tobytes())


class Samples(Sequence[Sample]):
    """Indexes those samples of some shards that have a label. Only five numbers for each stay in memory."""

    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths = paths
        self.shards = array("i")  # each sample's index into `paths`
        self.starts = array("i")  # its offset in that shard
        self.lengths = array("i")
        self.labels = array("i")  # how many labels it has
        self.checksums = array("I")
        self.label_counts = torch.zeros(vocab_size, dtype=torch.int64)  # by token
        digest = hashlib.sha256()
        for number, path in enumerate(paths):
            start = 0
            for sample in read_shard(path):
                if ((sample.tokens < 0) | (sample.tokens >= vocab_size)).any():
                    raise _damaged_shard_error(path, "it has tokens outside the target's vocabulary")
                labels = sample.tokens[sample.is_label].long()
                if len(labels):
                    self.shards.append(number)
                    self.starts.append(start)
                    self.lengths.append(len(sample.tokens))
                    self.labels.append(len(labels))
                    self.checksums.append(_sample_checksum(sample))
                    self.label_counts.index_add_(0, labels, torch.ones_like(labels))
                    digest.update(sample.key + sample.supervised.numpy().tobytes())
                start += len(sample.tokens)
        self.hash = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        span = slice(self.starts[index], self.starts[index] + self.lengths[index])
        path = self.paths[self.shards[index]]
        # The shard was verified when the run began, which may have been days ago.
        try:
            with safe_open(path, "pt") as shard:
                sample = Sample(*(shard.get_slice(field)[span].clone() for field in Sample._fields))
        except (OSError, SafetensorError) as error:
            raise _damaged_shard_error(path, first_line(error)) from error
        if _sample_checksum(sample) != self.checksums[index]:
            raise _damaged_shard_error(path, MISMATCH)
        return sample
