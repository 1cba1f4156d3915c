"""Finds where a reply first differs from plain decoding's."""

from bisect import bisect
from typing import Any

from torch import Tensor

from decode.eval.bench.backend import Reply
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.target import Target
from decode.parallel.group import RankGroup
from decode.parallel.leader import leader_of


def difference(target: Target, prompt: list[int], expected: Reply, found: Reply) -> dict[str, Any] | None:
    """Returns the number (from 1) and the logit gap of the first token that differs, or None if none does."""
    tokens = expected.tokens
    assert tokens is not None
    if found.tokens is not None:
        return None if found.tokens == tokens else first_difference(target, prompt, tokens, found.tokens)

    # A server returns only text, so this looks for the shortest prefix of the tokens that the text does not start with.
    text = _comparable(found.text)
    if text == _comparable(expected.text):
        return None

    def differs_within(num_tokens: int) -> bool:
        prefix = target.source.tokenizer.decode(tokens[:num_tokens], skip_special_tokens=True)
        return not text.startswith(_comparable(prefix))

    return {"token": bisect(range(len(tokens)), False, key=differs_within), "logit_gap": None}


def first_difference(target: Target, prompt: list[int], expected: list[int], found: list[int]) -> dict[str, Any]:
    """Returns the number (from 1) of the first token that differs, and the gap between the two tokens' logits.

    In greedy decoding, a gap near 0 is a tie that rounding broke differently, and a large one is a bug.
    """
    for index, (expected_token, found_token) in enumerate(zip(expected, found, strict=False)):
        if expected_token != found_token:
            leader = leader_of(target)
            text = prompt, expected[:index]
            logits = leader.run_on_all(_next_logits, *text) if leader else _next_logits(target, None, *text)
            return {"token": index + 1, "logit_gap": (logits[expected_token] - logits[found_token]).item()}
    return {"token": min(len(expected), len(found)) + 1, "logit_gap": None}


def _next_logits(target: Target, ranks: RankGroup | None, prompt: list[int], reply: list[int]) -> Tensor:
    return target.logits(SingleSequenceRunner(target, prompt, reply).last_state)


def _comparable(text: str) -> str:
    """Strips a leading space and an incomplete last character, which some servers send and others do not."""
    return text.lstrip(" ").rstrip("\N{REPLACEMENT CHARACTER}")
