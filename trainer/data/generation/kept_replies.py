"""Keeps the replies of shards that no longer fit the data, and finds them again by their prompts.

When rows are added, the others move to other shards. So an outdated shard is set aside, and never overwritten.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from spec_common.errors import InputError
from trainer.data.shards import Sample, read_shard, stored_key

FOLDER = "kept"
OPEN_SHARDS = 16


def set_aside(paths: Iterable[Path], data: Path) -> None:
    """Moves shards into a new numbered folder under `data`. Only one rank may call it."""
    numbers = [int(folder.name) for folder in _folders(data)]
    folder = data / FOLDER / f"{max(numbers, default=0) + 1:04}"
    for path in paths:
        folder.mkdir(parents=True, exist_ok=True)
        path.replace(folder / path.name)


def _folders(data: Path) -> list[Path]:
    """Returns the folders of shards that were set aside, oldest first."""
    folders = (folder for folder in (data / FOLDER).glob("*/") if folder.name.isdecimal())
    return sorted(folders, key=lambda folder: int(folder.name))


class KeptReplies:
    """Looks up the replies that were set aside under `data`, if they were generated with the present settings.

    `digest` returns the end of the key that a shard of some prompts has with those settings.
    """

    def __init__(self, data: Path, digest: Callable[[list[list[int]]], str], is_greedy: bool) -> None:
        self.data = data
        self.digest = digest
        self.is_greedy = is_greedy
        self._num_taken: Counter[bytes] = Counter()
        self._read = lru_cache(OPEN_SHARDS)(lambda path: list(read_shard(path)))

    def take(self, prompt: Sequence[int]) -> Sample | None:
        """Returns a prompt with its reply. A sampled reply is given out once, so that a prompt's copies differ."""
        if not self._places:
            return None
        key = _prompt_key(prompt)
        places = self._places.get(key, [])
        copy = min(self._num_taken[key], len(places) - 1) if self.is_greedy else self._num_taken[key]
        if not 0 <= copy < len(places):
            return None
        self._num_taken[key] += 1
        path, index = places[copy]
        return self._read(path)[index]

    @cached_property
    def _places(self) -> dict[bytes, list[tuple[Path, int]]]:
        """Returns where each prompt's replies are, in the newest folder that has any."""
        places: dict[bytes, list[tuple[Path, int]]] = {}
        for folder in _folders(self.data):
            in_folder: dict[bytes, list[tuple[Path, int]]] = {}
            for path in sorted(folder.glob("*.safetensors")):
                for index, prompt in enumerate(self._prompts(path)):
                    in_folder.setdefault(_prompt_key(prompt), []).append((path, index))
            places |= in_folder
        return places

    def _prompts(self, path: Path) -> list[list[int]]:
        """Returns a shard's prompts, or none if it is damaged or has other settings."""
        try:
            prompts = [sample.tokens[~sample.supervised].tolist() for sample in read_shard(path)]
        except InputError:
            return []
        return prompts if (stored_key(path) or "").endswith(self.digest(prompts)) else []


def _prompt_key(prompt: Sequence[int]) -> bytes:
    return hashlib.sha256(array("i", prompt).tobytes()).digest()
