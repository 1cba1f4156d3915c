"""Builds, saves and searches REST's datastore: a tokenised corpus and its suffix array, which are memory-mapped."""

import json
import math
import warnings
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from heads import TargetSpec
from spec_common.atomic_io import atomic_file, write_json
from spec_common.checksums import MISMATCH, DamagedFileError
from spec_common.errors import InputError, first_line, require

FORMAT_VERSION = 1
MANIFEST = "datastore.json"
# The file is named after its checksum, so that a rebuild leaves the old store intact until the manifest changes.
ARRAYS = "datastore-{}.npy"
END = -1  # It follows each document, and sorts before every token.
SORTED_TOKENS = 16  # Suffixes are sorted by this many of their first tokens only.
MAX_TOKENS = 2**31 - 1


def is_datastore(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


class Datastore:
    """Finds what follows a sequence of tokens in a corpus."""

    def __init__(self, arrays: np.ndarray) -> None:
        """Takes [2, T] int32: the tokens, and the suffix array (positions in the order of their suffixes)."""
        self.arrays = arrays
        self.tokens, self.suffixes = arrays

    @classmethod
    def build(cls, documents: Iterable[Sequence[int]]) -> "Datastore":
        pieces = [np.array([*document, END], dtype=np.int32) for document in documents if len(document) > 1]
        count = sum(map(len, pieces))
        require(count, "The corpus has no text of two tokens or more. Name files that hold some.")
        require(count <= MAX_TOKENS, f"The corpus has {count} tokens, but the limit is {MAX_TOKENS}. Use fewer.")
        tokens = np.concatenate(pieces)
        return cls(np.stack([tokens, _sort_suffixes(tokens)], dtype=np.int32))

    def search(self, text: Sequence[int], depth: int, max_matches: int) -> tuple[int, list[list[int]]]:
        """Finds the longest suffix of `text` that a document continues. Returns its length and its continuations.

        Each continuation has up to `depth` tokens. They come from at most `max_matches` occurrences, evenly spaced in
        sorted order, so that each next token keeps its share.
        """
        length, occurrences = self._longest_suffix(text)
        stride = max(math.ceil(len(occurrences) / max_matches), 1)
        starts = self.suffixes[occurrences.start : occurrences.stop : stride].astype(np.int64) + length
        rows = self.tokens.take(starts[:, None] + np.arange(depth), mode="clip").tolist()
        return length, [row[: row.index(END)] if END in row else row for row in rows]

    def save(self, folder: Path, target: TargetSpec) -> None:
        checksum = self._checksum()
        path = folder / ARRAYS.format(checksum)
        with atomic_file(path) as pending, pending.open("wb") as file:
            np.save(file, self.arrays)
        identity = {"model": target.name, "tokenizer_hash": target.tokenizer_hash, "checksum": checksum}
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **identity})
        for old_path in set(folder.glob(ARRAYS.format("[0-9a-f]" * 8))) - {path}:
            old_path.unlink(missing_ok=True)

    @classmethod
    def load(cls, name: str | Path, target: TargetSpec) -> "Datastore":
        """Maps a saved datastore into memory, and checks that it is intact and has the target's vocabulary."""
        folder = Path(name).expanduser()
        rebuild = f"`headstart datastore --model {target.name}`"
        require(is_datastore(folder), f"There is no datastore at {name}. Name its folder, or build one with {rebuild}.")
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            version = manifest["format_version"]
            require(
                version <= FORMAT_VERSION,
                f"The datastore in {name} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade Headstart.",
            )
            store = cls(_map_arrays(folder / ARRAYS.format(manifest["checksum"])))
            if store.arrays.dtype != np.int32 or store._checksum() != manifest["checksum"]:
                raise DamagedFileError(MISMATCH)
            require(
                manifest["tokenizer_hash"] == target.tokenizer_hash and store.tokens.max() < target.vocab_size,
                f"The datastore in {name} was made for {manifest['model']}, which has another vocabulary than "
                f"{target.name}. Build one with {rebuild}.",
            )
        except InputError:
            raise
        except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
            cause = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(
                f"The datastore in {name} is damaged: {cause}. Copy it again, or rebuild it with {rebuild}."
            ) from error
        return store

    def _longest_suffix(self, text: Sequence[int]) -> tuple[int, range]:
        """Returns the length and the occurrences of the longest suffix that is found, by bisection on the length."""
        length = 0
        found = range(0)
        too_long = min(len(text) + 1, SORTED_TOKENS)
        while length + 1 < too_long:
            middle = (length + too_long) // 2
            if occurrences := self._occurrences(list(text[-middle:])):
                length = middle
                found = occurrences
            else:
                too_long = middle
        return length, found

    def _occurrences(self, pattern: list[int]) -> range:
        """Returns the range of `suffixes` that start with `pattern` and one more token of the same document."""

        def prefix(position: np.int32) -> list[int]:
            return self.tokens[position:][: len(pattern) + 1].tolist()

        first = bisect_left(self.suffixes, [*pattern, END + 1], key=prefix)
        end = bisect_left(self.suffixes, [*pattern, MAX_TOKENS], first, key=prefix)
        return range(first, end)

    def _checksum(self) -> str:
        return f"{zlib.crc32(self.arrays.data):08x}"


def _map_arrays(path: Path) -> np.ndarray:
    try:
        with warnings.catch_warnings(action="ignore"):
            mapped = np.load(path, mmap_mode="r")
    except OSError:
        raise
    except Exception as error:  # numpy parses the header as Python source, so damage raises errors of many types.
        raise DamagedFileError(f"{path.name} is cut short or has a damaged header") from error
    return np.asarray(mapped)  # A slice of a plain array is several times cheaper than a slice of a memmap.


def _sort_suffixes(tokens: np.ndarray) -> np.ndarray:
    """Returns the suffix array, by prefix doubling: the ranks of two adjacent spans, packed, sort their union."""
    ranks = tokens.astype(np.int64) - END + 1  # Rank 0 stands for a position past the end.
    span = 1
    while True:
        keys = ranks << 32
        keys[:-span] |= ranks[span:]
        order = keys.argsort()
        span *= 2
        if span >= SORTED_TOKENS:
            return order
        keys = keys[order]
        ranks[order] = np.r_[True, keys[1:] != keys[:-1]].cumsum(dtype=np.int32)
