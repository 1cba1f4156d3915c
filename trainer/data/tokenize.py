"""Fits the data's own words into samples, and counts all that this leaves out."""

from collections import Counter
from collections.abc import Iterator

from decode.model.checkpoint import ModelCheckpoint
from spec_common.console import log
from spec_common.data.row_formats import Chat, Content
from trainer.data import chat_samples
from trainer.data.shards import Sample


def encoded(
    source: ModelCheckpoint, eos_ids: set[int], max_length: int, left_out: Counter[str], content: Content
) -> Iterator[Sample]:
    """A chat is cut at `max_length`, since a reply needs its prompt. A text goes on in another sample."""
    losses: set[str] = set()
    found = list(chat_samples.transcripts(source, content, eos_ids, losses))
    left_out.update(sorted(losses))
    left_out["chats without a reply dropped"] += not found
    if found and isinstance(content, Chat):
        left_out["last turns without a reply dropped"] += chat_samples.awaits_reply(content)
    for tokens, supervised in found:
        is_cut = len(tokens) > max_length and (isinstance(content, Chat) or not all(supervised))
        left_out["rows cut at data.max_length"] += is_cut
        for start in range(0, 1 if is_cut else len(tokens), max_length):
            flags = supervised[start : start + max_length]
            if any(flags):  # the target need not read what follows the last label
                end = len(flags) - flags[::-1].index(True)
                yield Sample.of(tokens[start : start + end], flags[:end])
            else:
                left_out["rows without a token to learn dropped"] += 1


def log_counts(counts: Counter[str]) -> None:
    for what, count in (+counts).items():
        log.print(f"{what[0].upper()}{what[1:]}: {count:,}")
