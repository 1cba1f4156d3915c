"""Tells which parts of a reply were drafted."""

from collections.abc import Iterator

from decode.core.request import Request
from decode.engine.engine import Engine


def drafted_pieces(engine: Engine, request: Request) -> Iterator[tuple[str, bool]]:
    """Streams a reply as pieces of text, each with a flag that tells whether it was drafted.

    All tokens of a decode step are accepted draft tokens except the last, which the target sampled.
    """
    num_shown_chars = 0
    num_seen_tokens = 0
    for _ in engine.run([request]):
        new_text = request.settled_text[num_shown_chars:]
        new_tokens = request.reply[num_seen_tokens:]
        num_shown_chars += len(new_text)
        num_seen_tokens = len(request.reply)

        last_token_text = engine.target.source.tokenizer.decode(new_tokens[-1:], skip_special_tokens=True)
        drafted = new_text.removesuffix(last_token_text) if len(new_tokens) > 1 else ""
        sampled = new_text[len(drafted) :]
        if drafted:
            yield drafted, True
        if sampled:
            yield sampled, False
