"""Implements `data.history: target`, in which the target answers a chat's turns in order and they share a sample.

With the data's own history, each reply needs a sample of its own, and training reads the earlier turns again for each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from spec_common.data.messages import Message
from spec_common.data.row_formats import Chat
from trainer.data.chat_samples import is_learnt
from trainer.data.shards import Sample


def without_given_replies(chat: Chat) -> Chat:
    """Drops the data's replies from the end of a chat, and makes follow-ups of the user's turns between them.

    It stops at what the target's reply could not stand in for, such as a tool call whose result the data holds.
    """
    messages = list(chat.messages)
    follow_ups = list(chat.follow_ups)
    if _ends_with_plain_reply(messages):
        messages.pop()
    while messages[-1]["role"] == "user" and "name" not in messages[-1] and _ends_with_plain_reply(messages[:-1]):
        follow_ups.insert(0, messages[-1]["content"])
        del messages[-2:]
    return replace(chat, messages=messages, follow_ups=follow_ups)


def _ends_with_plain_reply(messages: Sequence[Message]) -> bool:
    if len(messages) < 2:
        return False
    asked, reply = messages[-2:]
    is_reply = asked["role"] in ("user", "tool") and reply["role"] == "assistant"
    return is_reply and is_learnt(reply) and not reply.get("tool_calls")


def join_turns(rounds: Iterable[Iterable[Sample]]) -> list[Sample]:
    """Joins each sample to one of the next round whose prompt begins with its very tokens, reply included.

    The hidden states of those tokens are the same in both, so the head learns the same from the joined sample. Where
    the template renders a reply differently as history, as by dropping its thinking, no prompt matches.
    """
    finished: list[Sample] = []
    previous: list[Sample] = []
    for samples in rounds:
        current = []
        for sample in samples:
            prompt = sample.tokens[~sample.supervised]
            supervised = sample.supervised.clone()
            for index, earlier in enumerate(previous):
                length = len(earlier.tokens)
                if earlier.tokens.equal(prompt[:length]):
                    supervised[:length] = previous.pop(index).supervised
                    break
            current.append(Sample(sample.tokens, supervised))
        finished += previous
        previous = current
    return finished + previous
