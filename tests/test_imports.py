"""These tests hold the rules about imports that the contracts in pyproject.toml cannot express."""

import ast
from pathlib import Path

import decode
from decode import llmapi

TESTS = Path(__file__).parent


def imported_names(path):
    """Yields the dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_test_module_is_imported():
    test_modules = {path.stem for path in TESTS.rglob("test_*.py")} | {"conftest"}
    found = [
        f"{path.relative_to(TESTS)} imports {name}"
        for path in TESTS.rglob("*.py")
        for name in imported_names(path)
        if test_modules.intersection(name.split("."))
    ]
    assert not found, "Move what these share to tests/support."


def test_llmapi_has_every_public_name():
    assert {"LLM", "SamplingParams", "KvCacheConfig"} <= set(llmapi.__all__)
    assert llmapi.__all__ == decode.__all__
    for name in decode.__all__:
        assert getattr(llmapi, name) is getattr(decode, name)
