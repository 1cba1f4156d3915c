"""`python -m decode datastore`: reads text and chats, and writes the datastore that REST drafts from."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from decode.chats import to_chat
from decode.console import out, progress
from decode.datastore import END, MANIFEST, Datastore
from decode.source import ModelSource
from heads.errors import InputError, first_line, require
from heads.files import check_writable

SUFFIXES = (".txt", ".jsonl")
# A tokenizer needs hundreds of bytes for each token of its input, so a long file becomes several documents.
DOCUMENT_CHARACTERS, DOCUMENTS_AT_ONCE = 2**16, 64
SHAPES = 'Write each line like {"text": "Rain fell."} or {"messages": [{"role": "user", "content": "Hi"}]}.'


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="the target, of which only the tokenizer is read: a Hub name or a folder")
    add("--corpus", type=Path, nargs="+", required=True, metavar="FILE", help=".txt files, or .jsonl of texts or chats")
    add("--output", type=Path, required=True, metavar="DIR", help="the folder to write, which --drafter then takes")


def run(args: Namespace) -> None:
    for path in args.corpus:
        require(path.is_file(), f"There is no file at {path}. Give --corpus files, such as texts/*.txt.")
        require(path.suffix.lower() in SUFFIXES, f"{path} is not a {' or '.join(SUFFIXES)} file. Convert or rename it.")
    check_writable(args.output / MANIFEST)
    source = ModelSource(args.model)
    store = Datastore.build(_documents(args.corpus, source))
    store.save(args.output, source.spec)
    documents = int((store.tokens == END).sum())
    out.print(f"Wrote {len(store.tokens) - documents:,} tokens of {documents:,} documents to {args.output}")


def _documents(paths: Sequence[Path], source: ModelSource) -> Iterator[list[int]]:
    vocab_size = source.config.vocab_size
    with progress("Reading", len(paths)) as advance:
        for path in paths:
            texts = _texts(path, source)
            while some := list(islice(texts, DOCUMENTS_AT_ONCE)):
                for ids in source.tokenizer(some, add_special_tokens=False, verbose=False)["input_ids"]:
                    # A tokenizer may know more tokens than its model does.
                    yield [token for token in ids if token < vocab_size]
            advance()


def _texts(path: Path, source: ModelSource) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if path.suffix.lower() == ".txt":
                while lines := file.readlines(DOCUMENT_CHARACTERS):
                    yield "".join(lines)
            else:
                yield from (_text(line, f"{path}, line {n}", source) for n, line in enumerate(file, 1) if line.strip())
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. Name a file that is saved as UTF-8.") from error


def _text(line: str, place: str, source: ModelSource) -> str:
    """A chat comes as the target would see it, in its template."""
    try:
        row = json.loads(line)
        require(isinstance(row, dict), "it is not an object")
        is_text = isinstance(row.get("text"), str)
        text = row["text"] if is_text else source.chat_text(to_chat(row), add_generation_prompt=False)
        text.encode()  # JSON can spell half a character, which no tokenizer takes
    except ValueError as error:
        cause = f"it is not JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else first_line(error)
        raise InputError(f"{place}: {cause.rstrip('.')}. {SHAPES}") from error
    return text
