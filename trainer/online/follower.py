"""Follows a recording, and hands over each request that can be learnt from."""

from collections.abc import Iterator
from typing import Any

from spec_common.console import log
from spec_common.errors import require
from spec_common.recording import Recording, is_recording
from trainer.online.pool import ServedRequest


class Follower:
    """Remembers how far the recording has been read."""

    def __init__(self, recording: Recording, max_length: int) -> None:
        self.recording = recording
        self.max_length = max_length
        self.last_number = 0
        self.num_read = 0
        self.num_too_long = 0

    def new_requests(self) -> Iterator[ServedRequest]:
        """Yields the requests that were recorded since the last call, each cut to `max_length`."""
        if not is_recording(self.recording.folder):  # Its owner has deleted it, and a server may begin another.
            return
        if self.recording.has_new_manifest():
            self._reopen()
        num_damaged = len(self.recording.damaged_rows)
        for row in self.recording.rows(after=self.last_number):
            self.last_number = row.number
            self.num_read += 1
            request = ServedRequest.of(row, self.max_length)
            if request.has_labels:
                yield request
            elif len(row.tokens) > self.max_length:
                self._count_too_long()
        if len(self.recording.damaged_rows) > num_damaged:
            log.print(f"Damaged rows skipped in {self.recording.folder}: {len(self.recording.damaged_rows)}.")

    def _reopen(self) -> None:
        """Starts again from the first row if the folder has been emptied, and a server has begun another recording."""
        present = Recording(self.recording.folder)
        before = self.recording.target
        require(
            (present.target.tokenizer_hash, present.target.weights_hash)
            == (before.tokenizer_hash, before.weights_hash),
            f"{present.folder} now records another model, {present.target.model}. Learn for it in another --output.",
        )
        if present.id != self.recording.id:
            self.last_number = 0
        self.recording = present

    def _count_too_long(self) -> None:
        self.num_too_long += 1
        if self.num_too_long.bit_count() == 1:  # It is said at each power of two.
            log.print(
                f"{self.num_too_long} of {self.num_read} requests were skipped, as their prompts fill data.max_length "
                f"{self.max_length}. Raise that and train.batch_tokens to learn from them."
            )

    def state(self) -> dict[str, Any]:
        return {"id": self.recording.id, "last_number": self.last_number, "num_read": self.num_read}

    def restore(self, state: dict[str, Any]) -> None:
        self.num_read = state["num_read"]
        if state["id"] == self.recording.id:
            self.last_number = state["last_number"]
