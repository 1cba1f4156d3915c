"""`python -m decode datastore`: reads text and chats, and writes the datastore that REST drafts from."""

from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from decode.drafters.model_free.datastore import END, MANIFEST, Datastore
from decode.model.checkpoint import ModelCheckpoint
from spec_common.atomic_io import check_writable
from spec_common.console import log, out, progress
from spec_common.data.readers import find_files, read_rows
from spec_common.data.row_formats import COLUMNS, Chat, Content, Tokens, at, parse_row
from spec_common.data.thinking import split_thinking


def run(args: Namespace) -> None:
    paths = [path for name in args.corpus for path in find_files(name, log.print)]
    check_writable(args.output / MANIFEST)
    source = ModelCheckpoint(args.model)
    left_out: Counter[str] = Counter()
    store = Datastore.build(_documents(paths, source, left_out))
    for what, count in (+left_out).items():
        log.print(f"{what}: {count:,}")
    store.save(args.output, source.spec)
    documents = int((store.tokens == END).sum())
    out.print(f"Wrote {len(store.tokens) - documents:,} tokens of {documents:,} documents to {args.output}")


def _documents(paths: Sequence[Path], source: ModelCheckpoint, left_out: Counter[str]) -> Iterator[list[int]]:
    vocabulary = range(source.config.vocab_size)  # a tokenizer may know more tokens than its model does
    with progress("Reading", len(paths)) as advance:
        for path in paths:
            for row in read_rows(path, COLUMNS, log.print):
                with at(row.place):
                    ids = _ids(parse_row(row.read())[0], source, left_out)
                if ids:
                    known = [token for token in ids if token in vocabulary]
                    left_out["Tokens outside the model's vocabulary dropped"] += len(ids) - len(known)
                    yield known
            advance()


def _ids(content: Content, source: ModelCheckpoint, left_out: Counter[str]) -> Sequence[int]:
    """A chat comes as the target would see it, in its template."""
    if isinstance(content, Tokens):
        content.check(source.config.vocab_size, source.name)
        return content.ids
    if isinstance(content, Chat):
        asked = [{"role": "user", "content": turn} for turn in content.follow_ups]
        text = source.chat.text([*content.messages, *asked], content.tools, add_generation_prompt=False)
        omissions = source.chat.omissions(content.messages, content.tools)
        if any(split_thinking(turn)[0] not in text for turn in content.messages if turn["role"] == "assistant"):
            omissions.add("thinking")
        left_out.update(f"Chats with {kind} that the template leaves out" for kind in sorted(omissions))
    else:
        text = content.text
    return source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
