"""Loads a model's tokenizer, and turns chats and texts into its tokens."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from decode.data.shapes import Message
from heads.errors import InputError, first_line


def load_tokenizer(name: str) -> Any:
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def given_tokenizer(tokenizer: Any) -> Any:
    """Returns the tokenizer that the user gave as a folder, a Hub name or an object, or None."""
    if tokenizer is None or hasattr(tokenizer, "get_vocab"):
        return tokenizer
    try:
        return load_tokenizer(str(tokenizer))
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no tokenizer at {tokenizer}. Give a folder, a Hub name or a transformers tokenizer."
        ) from error


class ChatFormat:
    """Renders chats with a model's own chat template. Training and serving both go through it."""

    def __init__(self, model_name: str, tokenizer: Any) -> None:
        self.model_name = model_name
        self.tokenizer = tokenizer

    def text(self, messages: Sequence[Message], tools: Any = None, add_generation_prompt: bool = True) -> str:
        """Returns a chat as the model should see it. A model without a template gets the messages as plain text."""
        if self.tokenizer.chat_template is None:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(
                f"The chat template of {self.model_name} refuses a chat: {first_line(error)}. Change its roles."
            ) from error

    def ids(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """Returns the prompt for the next reply. A template writes its own special tokens."""
        untemplated = self.tokenizer.chat_template is None
        return self.tokenizer.encode(self.text(messages, tools), add_special_tokens=untemplated, verbose=False)

    def plain_text_ids(self, text: str) -> list[int]:
        """Tokenizes plain text. A text that has been through a template has its first token already."""
        templated = text.startswith(tuple(self.tokenizer.all_special_tokens))
        return self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)
