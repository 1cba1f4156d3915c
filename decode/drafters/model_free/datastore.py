"""A tokenised corpus and its suffix array, in a folder from which they are mapped into memory."""

import json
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
# Named by its checksum, so that a rebuild leaves the old store whole until the manifest changes.
ARRAYS = "datastore-{}.npy"
END = -1  # follows each document, and sorts before every token
SORTED_TOKENS = 16  # suffixes are in the order of their first tokens only
MAX_TOKENS = 2**31 - 1


def is_datastore(path: str | Path) -> bool:
    return (Path(path).expanduser() / MANIFEST).is_file()


class Datastore:
    def __init__(self, arrays: np.ndarray) -> None:
        """From [2, T] int32: the tokens, and their positions in the order of the suffixes that begin there."""
        self.arrays = arrays
        self.tokens, self.suffixes = arrays

    @classmethod
    def build(cls, documents: Iterable[Sequence[int]]) -> "Datastore":
        pieces = [np.array([*document, END], dtype=np.int32) for document in documents if len(document) > 1]
        count = sum(map(len, pieces))
        require(count, "The corpus has no text of two tokens or more. Name files that hold some.")
        require(count <= MAX_TOKENS, f"The corpus has {count} tokens, and a datastore holds {MAX_TOKENS}. Use fewer.")
        tokens = np.concatenate(pieces)
        return cls(np.stack([tokens, _sort_suffixes(tokens)], dtype=np.int32))

    def search(self, text: Sequence[int], depth: int, most: int) -> tuple[int, list[list[int]]]:
        """The length of the longest end of `text` that goes on in a document, and up to `depth` tokens after it.

        Those come from `most` of its occurrences, spread evenly, so that each next token keeps its share.
        """
        length, found = 0, range(0)
        too_long = min(len(text) + 1, SORTED_TOKENS)
        while length + 1 < too_long:
            size = (length + too_long) // 2
            if occurrences := self._occurrences(list(text[-size:])):
                length, found = size, occurrences
            else:
                too_long = size
        starts = self.suffixes[found.start : found.stop : -(-len(found) // most) or 1].astype(np.int64) + length
        rows = self.tokens.take(starts[:, None] + np.arange(depth), mode="clip").tolist()
        return length, [row[: row.index(END)] if END in row else row for row in rows]

    def save(self, folder: Path, target: TargetSpec) -> None:
        checksum = self._checksum()
        path = folder / ARRAYS.format(checksum)
        with atomic_file(path) as pending, pending.open("wb") as file:
            np.save(file, self.arrays)
        identity = {"model": target.name, "tokenizer_hash": target.tokenizer_hash, "checksum": checksum}
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **identity})
        for earlier in set(folder.glob(ARRAYS.format("[0-9a-f]" * 8))) - {path}:
            earlier.unlink(missing_ok=True)

    @classmethod
    def load(cls, name: str | Path, target: TargetSpec) -> "Datastore":
        folder, rebuild = Path(name).expanduser(), f"`python -m decode datastore --model {target.name}`"
        require(is_datastore(folder), f"There is no datastore at {name}. Name its folder, or build one with {rebuild}.")
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            require(
                (version := manifest["format_version"]) <= FORMAT_VERSION,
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
                f"The datastore in {name} is damaged: {cause}. Copy it again, or build it anew with {rebuild}."
            ) from error
        return store

    def _occurrences(self, pattern: list[int]) -> range:
        """The places in `suffixes` that begin with `pattern` and one more token of the same document."""

        def beginning(position: np.int32) -> list[int]:
            return self.tokens[position:][: len(pattern) + 1].tolist()

        first = bisect_left(self.suffixes, [*pattern, END + 1], key=beginning)
        return range(first, bisect_left(self.suffixes, [*pattern, MAX_TOKENS], first, key=beginning))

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
    """Prefix doubling: the ranks of two spans, side by side in one integer, order the span of twice the length."""
    ranks, span = tokens.astype(np.int64) - END + 1, 1  # 0 is past the end
    while True:
        keys = ranks << 32
        keys[:-span] |= ranks[span:]
        order, span = keys.argsort(), 2 * span
        if span >= SORTED_TOKENS:
            return order
        keys = keys[order]
        ranks[order] = np.r_[True, keys[1:] != keys[:-1]].cumsum(dtype=np.int32)
