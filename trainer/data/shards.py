"""Training samples on disk: safetensors files of tokens, from which a sample is read when its step comes."""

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
        raise _refusal(path, first_line(error)) from error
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
    ends = ([0], [len(shard["tokens"])])
    if starts != sorted(starts) or (starts[:1], starts[-1:]) != ends:
        raise DamagedFileError("its samples do not add up to its tokens")
    return shard, metadata


def _refusal(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it, and add --resume to have it written again.")


def _sample_checksum(sample: Sample) -> int:
    return zlib.crc32(sample.tokens.numpy().tobytes() + sample.supervised.numpy().tobytes())


class Samples(Sequence[Sample]):
    """Reads the samples of some shards that have a label. Only five numbers for each stay in memory."""

    def __init__(self, paths: Sequence[Path], vocab_size: int) -> None:
        self.paths = paths
        self.shards, self.starts, self.lengths, self.labels = (array("i") for _ in range(4))
        self.checksums = array("I")
        self.label_counts = torch.zeros(vocab_size, dtype=torch.int64)  # by token
        digest = hashlib.sha256()
        for number, path in enumerate(paths):
            start = 0
            for sample in read_shard(path):
                if ((sample.tokens < 0) | (sample.tokens >= vocab_size)).any():
                    raise _refusal(path, "it has tokens outside the target's vocabulary")
                if len(labels := sample.tokens[sample.is_label].long()):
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
            raise _refusal(path, first_line(error)) from error
        if _sample_checksum(sample) != self.checksums[index]:
            raise _refusal(path, MISMATCH)
        return sample
