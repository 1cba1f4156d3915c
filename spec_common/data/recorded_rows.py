"""Reads a server's recording as rows of tokens, in which only the reply is learnt."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from spec_common.data.readers import LogFn, Row
from spec_common.errors import require
from spec_common.recording import RecordedRequest, Recording


class RecordedRows:
    """Gives the same rows each time: those that were there at the start, whatever a server has appended since."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self.recording = Recording(folder)
        self.limit = limit
        self._numbers: list[int] | None = None  # once all rows have been read

    def rows(self, log: LogFn) -> Iterator[Row]:
        requests = self._read_first(log) if self._numbers is None else self._read_again(self._numbers)
        for request in requests:
            yield Row(f"{self.recording.folder}, row {request.number}", partial(_as_tokens, request))

    def _read_first(self, log: LogFn) -> Iterator[RecordedRequest]:
        numbers = []
        for request in islice(self.recording.rows(), self.limit):
            numbers.append(request.number)
            yield request
        self._numbers = numbers
        if self.recording.damaged_rows:
            log(f"Damaged rows skipped in {self.recording.folder}: {len(self.recording.damaged_rows):,}")

    def _read_again(self, numbers: list[int]) -> Iterator[RecordedRequest]:
        requests = self.recording.rows()
        for number in numbers:
            request = next(requests, None)
            require(
                request and request.number == number,
                f"Row {number} of {self.recording.folder} has been deleted since it was checked, as a server does "
                "with the oldest rows of a full recording. Copy the folder, and train on the copy.",
            )
            assert request
            yield request


def _as_tokens(request: RecordedRequest) -> dict[str, Any]:
    return {"input_ids": request.tokens, "loss_mask": [0] * request.prompt_length + [1] * len(request.reply)}
