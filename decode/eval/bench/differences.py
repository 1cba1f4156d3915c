"""Where a reply leaves plain decoding's."""

from bisect import bisect
from typing import Any

from decode.eval.bench.backend import Reply
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target


def difference(target: Target, prompt: list[int], expected: Reply, found: Reply) -> dict[str, Any] | None:
    tokens = expected.tokens
    assert tokens is not None
    if found.tokens is not None:
        return None if found.tokens == tokens else first_difference(target, prompt, tokens, found.tokens)
    text = _bare(found.text)
    if text == _bare(expected.text):
        return None

    def strays(count: int) -> bool:
        return not text.startswith(_bare(target.source.tokenizer.decode(tokens[:count], skip_special_tokens=True)))

    return {"token": bisect(range(len(tokens)), False, key=strays), "logit_gap": None}


def first_difference(target: Target, prompt: list[int], expected: list[int], found: list[int]) -> dict[str, Any]:
    """In greedy decoding, a gap near 0 is a tie that rounding broke differently, and a large one is a bug."""
    index = next((i for i, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), None)
    if index is None:
        return {"token": min(len(expected), len(found)) + 1, "logit_gap": None}
    logits = target.logits(SingleSequenceRunner(target, prompt, expected[:index]).last_state)
    return {"token": index + 1, "logit_gap": (logits[expected[index]] - logits[found[index]]).item()}


def _bare(text: str) -> str:
    """Servers differ in whether they send a reply's first space, and a character of which it holds only a part."""
    return text.lstrip(" ").rstrip("\N{REPLACEMENT CHARACTER}")
