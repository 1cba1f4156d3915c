"""`python -m decode datastore`: reads text and chats, and writes the datastore that REST drafts from."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from decode.console import log, out, progress
from decode.data.files import find_files, read_rows
from decode.data.shapes import COLUMNS, Chat, Content, Tokens, at, understand
from decode.datastore import END, MANIFEST, Datastore
from decode.source import ModelSource
from heads.files import check_writable


def run(args: Namespace) -> None:
    paths = [path for name in args.corpus for path in find_files(name, log.print)]
    check_writable(args.output / MANIFEST)
    source = ModelSource(args.model)
    store = Datastore.build(_documents(paths, source))
    store.save(args.output, source.spec)
    documents = int((store.tokens == END).sum())
    out.print(f"Wrote {len(store.tokens) - documents:,} tokens of {documents:,} documents to {args.output}")


def _documents(paths: Sequence[Path], source: ModelSource) -> Iterator[list[int]]:
    vocabulary = range(source.config.vocab_size)  # a tokenizer may know more tokens than its model does
    with progress("Reading", len(paths)) as advance:
        for path in paths:
            for row in read_rows(path, COLUMNS, log.print):
                with at(row.place):
                    ids = _ids(understand(row.read())[0], source)
                if ids:
                    yield [token for token in ids if token in vocabulary]
            advance()


def _ids(content: Content, source: ModelSource) -> Sequence[int]:
    """A chat comes as the target would see it, in its template."""
    if isinstance(content, Tokens):
        content.check(source.config.vocab_size, source.name)
        return content.ids
    if isinstance(content, Chat):
        asked = [{"role": "user", "content": turn} for turn in content.follow_ups]
        text = source.chat.text([*content.messages, *asked], content.tools, add_generation_prompt=False)
    else:
        text = content.text
    return source.tokenizer.encode(text, add_special_tokens=False, verbose=False)
