"""Compiles a constraint for one model's tokens. Callers do this on their own threads, so it delays no decode step."""

import json
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from decode.grammar.matcher import CompiledGrammar, GrammarMatcher, error_summary
from decode.grammar.params import GrammarError, GuidedDecodingParams, schema_text
from spec_common.errors import first_line, require_package

MAX_CHARACTERS = 200_000
MAX_OBJECTS = 2_000  # The time to compile a schema grows with the square of its properties.
# With free white space, the keys of an object could not be drafted, and a small model may write nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SPACE_AFTER_THINKING = r"/[ \n]{1,2}/?"
# llguidance follows references by recursion, and a long chain of them would overflow a usual stack and end the process.
BASE_STACK_BYTES = 2**23
STACK_BYTES_PER_CHARACTER = 2**12

Result = TypeVar("Result")
_stack_size_lock = threading.Lock()


class GrammarCompiler:
    """Any thread may call it. The first call takes about a second, to index the vocabulary."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        self.vocab_size = vocab_size
        self.eos_ids = sorted(token for token in eos_ids if token < vocab_size)
        self._vocabulary: Any = None
        self._special_ids: dict[str, int] = {}
        self._lock = threading.Lock()

    def compile(self, params: GuidedDecodingParams) -> CompiledGrammar:
        """Raises `GrammarError` for a constraint that is wrong, too large, or met by no text."""
        name, kind, text = _source(params)
        _check_size(name, kind, text + (params.thinking_start or "") + (params.thinking_end or ""))
        vocabulary = self._load_vocabulary()
        import llguidance

        try:
            grammar = _json_grammar(text) if kind == "json" else llguidance.grammar_from(kind, text)
            if params.thinking_end:
                grammar = self._after_thinking(grammar, params.thinking_start, params.thinking_end)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            start = _with_deep_stack(
                lambda: llguidance.LLMatcher(vocabulary, grammar, log_level=0, limits=limits), len(text)
            )
        except ValueError as error:
            raise GrammarError(f"The {name} cannot be read: {error_summary(str(error))}. Correct it.") from None
        compiled = CompiledGrammar(start, vocabulary, self.vocab_size)
        trial = GrammarMatcher(compiled, vocabulary.eos_tokens)
        trial.after()
        if trial.problem:
            raise GrammarError(f"The {name} cannot be enforced: {trial.problem}. Correct or simplify it.")
        return compiled

    # The next three methods write parts of a grammar in Lark syntax.

    def literal(self, text: str) -> str:
        """Returns an expression for exactly this text, in which the model's special tokens stand for themselves."""
        return " ".join(map(self._piece_expression, self._pieces(text))) or '""'

    def text_until(self, rule: str, mark: str) -> str:
        """Returns the definition of `rule` as any text up to the first `mark`, and that mark."""
        first, *others = self._pieces(mark)
        rest = " ".join(map(self._piece_expression, others))
        if first in self._special_ids:
            return f"{rule}: /(?s:.*)/ {self._piece_expression(first)} {rest}"
        return f"{rule}: {rule}_text {rest}\n{rule}_text[lazy]: /(?s:.*)/ {self._piece_expression(first)}"

    @staticmethod
    def json_value(schema: Any) -> str:
        """Returns an expression for a value of this schema, laid out as `GuidedDecodingParams.json` does it."""
        text = schema_text(schema)
        _check_size("JSON schema", "json", text)
        try:
            (grammar,) = json.loads(_json_grammar(text))["grammars"]
        except ValueError as error:
            raise GrammarError(f"The JSON schema cannot be read: {error_summary(str(error))}. Correct it.") from None
        return f"%json {json.dumps(grammar['json_schema'], ensure_ascii=False, separators=(',', ':'))}"

    def _after_thinking(self, grammar: str, start: str | None, end: str) -> str:
        """The thinking is part of the grammar, so that it may end anywhere in a draft."""
        answer = json.loads(grammar)["grammars"][0] if grammar.startswith("{") else {"lark_grammar": grammar}
        thinking = f"thinking {SPACE_AFTER_THINKING}"
        if start:
            thinking = f"({self.literal(start)} {thinking})?"
        outer = f"start: {thinking} @answer\n{self.text_until('thinking', end)}"
        return json.dumps({"grammars": [{"lark_grammar": outer}, answer | {"name": "answer"}]})

    def _pieces(self, text: str) -> list[str]:
        """Splits a text into special tokens and what lies between them."""
        self._load_vocabulary()
        present = sorted((token for token in self._special_ids if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [piece for piece in pieces if piece]

    def _piece_expression(self, piece: str) -> str:
        return f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else json.dumps(piece)

    def _load_vocabulary(self) -> Any:
        with self._lock:
            if self._vocabulary is None:
                require_package("llguidance", "Guided decoding")
                from llguidance.hf import from_tokenizer

                try:
                    width = max(self.vocab_size, len(self.tokenizer))
                    vocabulary = from_tokenizer(self.tokenizer, width, self.eos_ids or None)
                except ValueError as error:
                    raise GrammarError(
                        f"Guided decoding cannot read this model's tokenizer: {first_line(error)}. It takes those "
                        "that spell any text in bytes, so use another model or remove the constraint."
                    ) from None
                added = self.tokenizer.get_added_vocab()
                self._special_ids = {text: token for text, token in added.items() if vocabulary.is_special_token(token)}
                self._vocabulary = vocabulary
            return self._vocabulary


def _source(params: GuidedDecodingParams) -> tuple[str, Any, str]:
    """Returns the constraint's name in messages, llguidance's name for its format, and its text."""
    if params.regex is not None:
        return "regex", "regex", params.regex
    if params.grammar is not None:
        return "grammar", "grammar", params.grammar
    if params.choice is not None:
        return "choice", "choice", json.dumps(list(params.choice), ensure_ascii=False)
    return "JSON schema", "json", schema_text({"type": "object"} if params.json_object else params.json)


def _json_grammar(schema: str) -> str:
    require_package("llguidance", "Guided decoding")
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(schema, defaults=JSON_LAYOUT)


def _check_size(name: str, kind: str, text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"The {name} has {len(text):,} characters. Shorten it to {MAX_CHARACTERS:,}.")
    num_objects = len(re.findall(r'\{\s*["}]', text))
    if kind in ("json", "grammar") and num_objects > MAX_OBJECTS:
        raise GrammarError(f"The {name} has {num_objects:,} JSON objects in it. Cut it down to {MAX_OBJECTS:,}.")


def _with_deep_stack(function: Callable[[], Result], num_characters: int) -> Result:
    """Waits for `function`, which runs on a stack that is deep enough for any grammar of this length."""
    with ThreadPoolExecutor(1, "headstart-grammar") as executor:
        with _stack_size_lock:
            usual_size = threading.stack_size(BASE_STACK_BYTES + STACK_BYTES_PER_CHARACTER * num_characters)
            try:
                future = executor.submit(function)
            finally:
                threading.stack_size(usual_size)
        return future.result()
