"""Tokenizes rows into samples of at most `data.max_length` tokens, and counts all that this leaves out."""

from collections import Counter
from collections.abc import Iterator

from decode.model.checkpoint import ModelCheckpoint
from spec_common.data.row_formats import Chat, Content
from trainer.data import chat_samples
from trainer.data.shards import Sample


def tokenize_row(
    source: ModelCheckpoint, eos_ids: set[int], max_length: int, left_out: Counter[str], content: Content
) -> Iterator[Sample]:
    """Yields a row's samples. A long text is split, but a long chat is truncated, since a reply needs its prompt."""
    omitted: set[str] = set()
    transcripts = list(chat_samples.transcripts(source, content, eos_ids, omitted))
    left_out.update(sorted(omitted))
    left_out["chats without a reply dropped"] += not transcripts
    if transcripts and isinstance(content, Chat):
        left_out["last turns without a reply dropped"] += chat_samples.awaits_reply(content)
    for tokens, supervised in transcripts:
        is_cut = len(tokens) > max_length and (isinstance(content, Chat) or not all(supervised))
        left_out["rows cut at data.max_length"] += is_cut
        starts = range(1) if is_cut else range(0, len(tokens), max_length)
        for start in starts:
            mask = supervised[start : start + max_length]
            if any(mask):  # The tokens after the last label are dropped, since nothing needs them.
                end = len(mask) - mask[::-1].index(True)
                yield Sample.of(tokens[start : start + end], mask[:end])
            else:
                left_out["rows without a token to learn dropped"] += 1
