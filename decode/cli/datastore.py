"""Runs the `datastore` command, which reads text and chats, and writes the datastore that REST drafts from."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from decode.cli.template_flags import chosen_chat_format
from decode.drafters.model_free.datastore import END, MANIFEST, Datastore
from decode.model.checkpoint import ModelCheckpoint
from spec_common.atomic_io import check_writable
from spec_common.console import Advance, log, log_counts, out, progress
from spec_common.data.bad_rows import error_context
from spec_common.data.readers import Row, SkippedRowError, find_files
from spec_common.data.row_formats import Chat, Content, Tokens, parse_row
from spec_common.data.rows import rows_by_file
from spec_common.data.thinking import split_thinking


def run(args: Namespace) -> None:
    paths = [path for name in args.corpus for path in find_files(name, log.print)]
    check_writable(args.output / MANIFEST)
    source = ModelCheckpoint(args.model, revision=args.revision)
    source.chat = chosen_chat_format(args, source)
    left_out: Counter[str] = Counter()
    store = Datastore.build(_documents(paths, source, left_out))
    log_counts(left_out)
    store.save(args.output, source.spec)
    num_documents = int((store.tokens == END).sum())
    out.print(f"Wrote {len(store.tokens) - num_documents:,} tokens of {num_documents:,} documents to {args.output}")


def _documents(paths: Sequence[Path], source: ModelCheckpoint, left_out: Counter[str]) -> Iterator[list[int]]:
    """Yields the token ids of each row, and counts in `left_out` what was dropped."""
    vocabulary = range(source.config.vocab_size)  # A tokenizer may know more tokens than its model does.
    with progress("Reading", len(paths)) as advance:
        for row in _rows(paths, advance):
            try:
                with error_context(row.place):
                    ids = _token_ids(parse_row(row.read())[0], source, left_out)
            except SkippedRowError as reason:
                left_out[f"skipped {reason}"] += 1
                continue
            if ids:
                known = [token for token in ids if token in vocabulary]
                left_out["tokens outside the model's vocabulary dropped"] += len(ids) - len(known)
                yield known


def _rows(paths: Sequence[Path], advance: Advance) -> Iterator[Row]:
    for _, rows in rows_by_file(paths, log.print):
        yield from rows
        advance()


def _token_ids(content: Content, source: ModelCheckpoint, left_out: Counter[str]) -> Sequence[int]:
    """Returns the token ids of one row."""
    if isinstance(content, Tokens):
        content.check(source.config.vocab_size, source.name)
        return content.ids
    text = _render_chat(content, source, left_out) if isinstance(content, Chat) else content.text
    return source.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _render_chat(chat: Chat, source: ModelCheckpoint, left_out: Counter[str]) -> str:
    """Renders a chat with the target's template, and counts the kinds of content that the template leaves out."""
    follow_ups = [{"role": "user", "content": turn} for turn in chat.follow_ups]
    chat_format = source.chat.with_template_kwargs(chat.template_kwargs)
    text = chat_format.text([*chat.messages, *follow_ups], chat.tools, add_generation_prompt=False)
    omissions = chat_format.omissions(chat.messages, chat.tools)
    replies = [message for message in chat.messages if message["role"] == "assistant"]
    if any(split_thinking(reply)[0] not in text for reply in replies):
        omissions.add("thinking")
    left_out.update(f"chats with {kind} that the template leaves out" for kind in sorted(omissions))
    left_out.update(chat.notes)
    return text
