"""Finds a reply's thinking, which data sets and chat templates keep under several names."""

from spec_common.data.messages import Message

THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
OPEN = "<think>"
CLOSE = "</think>"


def named_thinking(message: Message) -> str:
    """Returns the thinking that a message holds in a field of its own, or an empty text."""
    values = (message.get(field) for field in THINKING_FIELDS)
    return next((value for value in values if isinstance(value, str) and value.strip()), "")


def has_structured_thinking(message: Message) -> bool:
    """Tells whether the thinking is an object or a list, as some APIs give it. No template renders that."""
    return any(isinstance(message.get(field), dict | list) and message[field] for field in THINKING_FIELDS)


def split_thinking(message: Message) -> tuple[str, Message]:
    """Returns a reply's thinking, whether it is named or inline, and the reply without it."""
    inline = ""
    answer = message["content"]
    # The opening mark is missing where the prompt held it, and the closing mark where the reply was cut short.
    if CLOSE in answer or answer.lstrip().startswith(OPEN):
        inline, _, answer = answer.partition(CLOSE)
        inline = inline.lstrip().removeprefix(OPEN)
        answer = answer.lstrip("\n")
    others = {field: value for field, value in message.items() if field not in THINKING_FIELDS}
    thinking = named_thinking(message) or inline
    return thinking.strip(), others | {"content": answer}
