"""Prints chats that each ask to add type hints to a short function of Python's standard library.

python -m benchmarks.type_hint_chats 64 > chats.jsonl

A larger count gives the same chats first, so it can extend a run.
"""

import ast
import json
import sysconfig
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

from benchmarks.online.traffic import requests_about

TASK = "Add type hints to this function.\n\n```python\n{}\n```"
MAX_CHARACTERS = 330


def top_level_functions(file: Path) -> Iterator[str]:
    """Yields their source. `ast.get_source_segment` would split the whole file again for each."""
    source = file.read_bytes()
    lines = source.splitlines()
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            *others, last = lines[node.lineno - 1 : node.end_lineno]
            yield b"\n".join([*others, last[: node.end_col_offset]]).decode()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="how many chats to print")
    count = parser.parse_args().count
    files = Path(sysconfig.get_path("stdlib")).glob("*.py")
    functions = [text for file in files for text in top_level_functions(file) if len(text) <= MAX_CHARACTERS]
    requests = requests_about(functions, [TASK])
    if not 0 < count <= len(requests):
        parser.error(f"count is {count}. Set it from 1 to {len(requests)}.")
    for request in requests[:count]:
        print(json.dumps({"messages": [{"role": "user", "content": request}]}))


if __name__ == "__main__":
    main()
