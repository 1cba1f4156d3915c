"""Tells which parts of a reply were drafted."""

from collections.abc import Iterator

from decode.core.request import Request
from decode.engine.engine import Engine


def drafted_pieces(engine: Engine, request: Request) -> Iterator[tuple[str, bool]]:
    """The reply as it comes, each piece with whether it was drafted. All of a step's tokens are, but its last."""
    shown = counted = 0
    for _ in engine.run([request]):
        text, tokens = request.settled_text[shown:], request.reply[counted:]
        shown, counted = shown + len(text), len(request.reply)
        last = engine.target.source.tokenizer.decode(tokens[-1:], skip_special_tokens=True)
        drafted = text.removesuffix(last) if len(tokens) > 1 else ""
        yield from (piece for piece in ((drafted, True), (text[len(drafted) :], False)) if piece[0])
