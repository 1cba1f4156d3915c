"""Makes two kinds of request from text that comes with Python: about its library's code, and its manual's prose."""

import ast
import random
import sysconfig
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

CODE_TASKS = (
    "Add a docstring to this function, and reply with the code.\n\n```python\n{}\n```",
    "Add type hints to this function, and reply with the code.\n\n```python\n{}\n```",
    "Describe what this function does.\n\n```python\n{}\n```",
    "Explain this function step by step.\n\n```python\n{}\n```",
)
PROSE_TASKS = (
    "Proofread this paragraph, and reply with the corrected text.\n\n{}",
    "Rewrite this paragraph in a friendly tone.\n\n{}",
    "Summarise this paragraph.\n\n{}",
    "Write three quiz questions about this paragraph.\n\n{}",
)
MIN_CHARACTERS = 150
MAX_CHARACTERS = 450


def code_requests() -> list[str]:
    """Asks for edits and descriptions of the standard library's functions."""
    return requests_about(functions_in(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))), CODE_TASKS)


def prose_requests() -> list[str]:
    """Asks for edits of the paragraphs of the language reference, and for summaries and questions."""
    return requests_about(paragraphs_in(topics.values()), PROSE_TASKS)


def functions_in(files: Iterable[Path]) -> list[str]:
    functions = []
    for file in files:
        lines = file.read_text(encoding="utf-8").split("\n")
        for node in ast.walk(ast.parse("\n".join(lines))):
            if isinstance(node, ast.FunctionDef):
                functions.append(textwrap.dedent("\n".join(lines[node.lineno - 1 : node.end_lineno])))
    return functions


def paragraphs_in(documents: Iterable[str]) -> list[str]:
    """Returns the paragraphs that are sentences, and not tables or code."""
    paragraphs = [" ".join(part.split()) for document in documents for part in document.split("\n\n")]
    return [text for text in paragraphs if text[:1].isupper() and text.endswith(".")]


def requests_about(texts: Iterable[str], tasks: Sequence[str]) -> list[str]:
    """Returns one request for each distinct text of a middling length, in a fixed random order."""
    chosen = sorted({text for text in texts if MIN_CHARACTERS <= len(text) <= MAX_CHARACTERS})
    generator = random.Random(0)
    generator.shuffle(chosen)
    return [generator.choice(tasks).format(text) for text in chosen]
