"""Follows a reply through the text that its caller has predicted, and finds the place again after each edit."""

from collections.abc import Sequence

# After a miss, the reply's end is looked up at these lengths. The longest that occurs in the prediction wins.
SUFFIX_LENGTHS = (16, 8, 6, 4, 3, 2, 1)
FIRST_MATCH_LENGTH = 12  # The prediction's start is trusted as if this many tokens had matched.
SOLID_MATCH_LENGTH = 6  # A shorter match may be chance, so it does not move the place from which searches start.
# A match of m tokens goes on for one more with odds of m ** LENGTH_EXPONENT to MISS_WEIGHT.
# These two were fitted to SmolLM2's greedy replies, and prompt lookup uses them too.
LENGTH_EXPONENT = 1.25
MISS_WEIGHT = 4.0
CONFIDENT_MATCH_LENGTH = 12  # After a match of this length, a drafter has little to add.


class Prediction:
    """Holds the predicted tokens, and the place in them that the reply has reached."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = tokens
        self.position = 0  # of the token that should come next
        self.match_length = FIRST_MATCH_LENGTH  # how many tokens before it equal the reply's last ones
        self._text = _as_text(tokens)
        self._anchor = 0  # where the latest solid match ended
        self._reply_length = 0

    def for_another_reply(self) -> "Prediction":
        """Returns a prediction at its start, which shares this one's tokens."""
        other = Prediction(())
        other.tokens = self.tokens
        other._text = self._text
        return other

    @property
    def is_confident(self) -> bool:
        return self.match_length >= CONFIDENT_MATCH_LENGTH and self.position < len(self.tokens)

    def advance(self, reply: Sequence[int]) -> None:
        """Moves to the end of the reply, which may have gained any number of tokens."""
        for length in range(self._reply_length + 1, len(reply) + 1):
            self._reply_length = length
            if self.position < len(self.tokens) and self.tokens[self.position] == reply[length - 1]:
                self.position += 1
                self.match_length += 1
            else:
                self._realign(_as_text(reply[max(0, length - SUFFIX_LENGTHS[0]) : length]))
            if self.match_length >= SOLID_MATCH_LENGTH:
                self._anchor = self.position

    def draft(self, max_tokens: int) -> list[tuple[int, float]]:
        """Returns the next tokens, each with the probability that it is right if those before it are."""
        tokens = self.tokens[self.position : self.position + max_tokens]
        odds = [max(1, self.match_length + depth) ** LENGTH_EXPONENT / MISS_WEIGHT for depth in range(len(tokens))]
        return [(token, value / (1 + value)) for token, value in zip(tokens, odds, strict=True)]

    def _realign(self, reply_end: str) -> None:
        """An edit usually resumes just after the place where it began, so the first occurrence from there is taken."""
        for length in SUFFIX_LENGTHS:
            if length > len(reply_end):
                continue
            suffix = reply_end[-length:]
            start = self._text.find(suffix, max(0, self._anchor - length))
            if start < 0 and length >= SOLID_MATCH_LENGTH:  # The reply may have moved or repeated an earlier part.
                start = self._text.rfind(suffix)
            if start >= 0:
                self.position = start + length
                self.match_length = length
                return
        self.position = self._anchor + 1  # The reply's token may have replaced a single one.
        self.match_length = 0


def _as_text(tokens: Sequence[int]) -> str:
    """Gives each token one character, so that Python's string search can find runs of tokens."""
    return "".join(map(chr, tokens))
