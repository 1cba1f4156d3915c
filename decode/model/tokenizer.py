"""Loads a model's tokenizer, and turns chats and texts into its tokens."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from heads.weights import find_file
from spec_common.console import log
from spec_common.data.messages import Arguments, Message
from spec_common.data.thinking import THINKING_FIELDS, named_thinking
from spec_common.errors import InputError, first_line, require, require_package

# A multimodal model may keep its template with its processor, where AutoTokenizer does not look.
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
# This word stands in for a part of a chat, to see where a template puts that part. No template escapes or trims it.
MARKER = "Hs7Marker"
# transformers removes null fields before it renders, so this start of a template makes a missing content null again.
RESTORE_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}{{ '' }}"
)
KINDS_OF_TURN = {"system": "system prompts", "tool": "tool results"}
# transformers would take these as its own arguments, or they would replace the chat itself.
RESERVED_VARIABLES = frozenset(
    {*inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters, "messages", "conversations"}
)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Loads the tokenizer of a folder or a Hub model, with its chat template."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (ValueError, ImportError) as error:
        # Whatever keeps transformers from reading a SentencePiece model, it tries tiktoken next and blames that.
        blames_tiktoken = any(word in str(error).lower() for word in ("tiktoken", "tokenizer.model"))
        if not blames_tiktoken or not find_file(name, "tokenizer.model", revision):
            raise
        require_package("sentencepiece", f"The tokenizer.model of {name}")
        raise InputError(
            f"The tokenizer.model of {name} cannot be read as a SentencePiece model. Copy it again, and check that "
            "protobuf is installed. If it is a tiktoken file, run `pip install tiktoken`."
        ) from error
    if not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(name, revision)
    return tokenizer


def _processor_template(name: str, revision: str | None) -> str | None:
    for filename in PROCESSOR_FILES:
        path = find_file(name, filename, revision)
        if path is None:
            continue
        try:
            template = json.loads(path.read_bytes()).get("chat_template")
        except (ValueError, AttributeError) as error:
            raise InputError(f"{path} is not a JSON object. Copy it again.") from error
        if template:
            require(isinstance(template, str), f"The chat_template in {path} is not text. Copy the file again.")
            return template
    return None


def given_tokenizer(tokenizer: Any) -> Any:
    """Returns the tokenizer that the user gave as a folder, a Hub name or an object, or None."""
    if tokenizer is None or hasattr(tokenizer, "get_vocab"):
        return tokenizer
    try:
        return load_tokenizer(str(tokenizer))
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"There is no tokenizer at {tokenizer}. Give a folder, a Hub name or a transformers tokenizer."
        ) from error


@dataclass(frozen=True)
class CallFormat:
    """Says how a template needs to be given a message with tool calls."""

    arguments_as_text: bool = False
    null_content: bool = False  # DeepSeek's templates render the calls only if the content is null.

    def apply(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        message = dict(message)
        if self.arguments_as_text:
            message["tool_calls"] = [_with_text_arguments(call) for call in message["tool_calls"]]
        if self.null_content and not message["content"]:
            message["content"] = None
        return message


CALL_FORMATS = (
    CallFormat(),
    CallFormat(arguments_as_text=True),
    CallFormat(null_content=True),
    CallFormat(arguments_as_text=True, null_content=True),
)


class ChatFormat:
    """Renders chats with a model's own chat template. Training and serving both go through it."""

    def __init__(self, model_name: str, tokenizer: Any, template: str | None = None) -> None:
        """`template` is used in place of the tokenizer's own."""
        self.model_name = model_name
        self.tokenizer = tokenizer
        self.template_kwargs: dict[str, Any] = {}  # the template's variables, such as enable_thinking
        self._template = template
        self._call_formats: dict[str, CallFormat] = {}  # by template
        self._has_warned = False

    @property
    def has_template(self) -> bool:
        return bool(self._template or self.tokenizer.chat_template)

    @property
    def template_source(self) -> str:
        """Returns the template's Jinja source. Named templates are joined, and a model without any has none."""
        template = self._template or self.tokenizer.chat_template or ""
        return "\n".join(template.values()) if isinstance(template, dict) else template

    def reads(self, variable: str) -> bool:
        """Tells whether the template mentions a variable. If it does not, that variable cannot change a prompt."""
        return variable in re.findall(r"\w+", self.template_source)

    def with_template_kwargs(self, template_kwargs: Mapping[str, Any] | None) -> Self:
        """Returns a format that also gives the template these variables. They override those that this one gives.

        A variable that the template does not read is refused unless it is false, which asks for nothing.
        """
        if not template_kwargs:
            return self
        for name, value in template_kwargs.items():
            require(name not in RESERVED_VARIABLES, f"chat_template_kwargs cannot set {name}. Leave it out.")
            require(
                value is False or self.reads(name),
                f"chat_template_kwargs has {name[:80]!r}, which the chat template of {self.model_name} does not "
                "read. Leave it out, or check its spelling.",
            )
        changed = copy(self)
        changed.template_kwargs = self.template_kwargs | dict(template_kwargs)
        return changed

    def text(self, messages: Sequence[Message], tools: Any = None, add_generation_prompt: bool = True) -> str:
        """Returns a chat as the model should see it. A model without a template gets the messages as plain text."""
        if not self.has_template:
            self._warn_of_no_template()
            return "\n\n".join(message["content"] for message in messages)
        if any(map(named_thinking, messages)):
            # A template may reject thinking in a place where it ignores the name that the data uses.
            with suppress(InputError):
                return self._render(list(map(_with_all_thinking_fields, messages)), tools, add_generation_prompt)
        return self._render(messages, tools, add_generation_prompt)

    def ids(self, messages: Sequence[Message], tools: Any = None) -> list[int]:
        """Returns the prompt for the next reply."""
        return self.encode(self.text(messages, tools))

    def encode(self, chat_text: str) -> list[int]:
        """Tokenizes a rendered chat. A template renders its own special tokens."""
        return self.tokenizer.encode(chat_text, add_special_tokens=not self.has_template, verbose=False)

    def plain_text_ids(self, text: str) -> list[int]:
        """Tokenizes plain text. A text that has been through a template has its first token already."""
        templated = text.startswith(tuple(self.tokenizer.all_special_tokens))
        return self.tokenizer.encode(text, add_special_tokens=not templated, verbose=False)

    def omissions(self, messages: Sequence[Message], tools: Any = None) -> set[str]:
        """Names the parts of a chat that the template leaves out, such as its tools, tool calls or system prompts."""
        kinds: dict[str, str] = {}  # by marker

        def new_marker(kind: str) -> str:
            marker = f"{MARKER}{len(kinds)}x"
            kinds[marker] = kind
            return marker

        marked = [dict(message) for message in messages]
        for message in marked:
            if message["role"] in KINDS_OF_TURN and message["content"]:
                message["content"] += new_marker(KINDS_OF_TURN[message["role"]])
            if message.get("tool_calls") and message["content"]:
                message["content"] += new_marker("text beside a tool call")
            if message.get("tool_calls"):
                message["tool_calls"] = [_renamed(call, new_marker("tool calls")) for call in message["tool_calls"]]
        marked_tools = [_renamed(tool, new_marker("tools")) for tool in tools] if tools else None
        if not kinds:
            return set()
        try:
            text = self.text(marked, marked_tools, add_generation_prompt=False)
            if marked[-1]["role"] == "assistant" and len(marked) > 1:
                # Mistral's templates render the system prompt only while the chat waits for a reply.
                text += self.text(marked[:-1], marked_tools)
        except InputError:  # A template that rejects the markers does read those parts.
            return set()
        return {kind for marker, kind in kinds.items() if marker not in text}

    def _warn_of_no_template(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.print(
                f"{self.model_name} has no chat template, so a chat's turns are joined as plain text. "
                "If it is a chat model, put its chat_template.jinja beside its tokenizer."
            )

    def _render(self, messages: Sequence[Message], tools: Any, add_generation_prompt: bool) -> str:
        if any(message.get("tool_calls") for message in messages):
            messages = list(map(self._call_format(tools).apply, messages))
        return self._apply_template(messages, tools, add_generation_prompt)

    def _apply_template(self, messages: Sequence[Message], tools: Any, add_generation_prompt: bool) -> str:
        try:
            template = self.tokenizer.get_chat_template(self._template, tools)
            if any(message["content"] is None for message in messages):
                template = RESTORE_NULL_CONTENT + template
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **self.template_kwargs,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise InputError(
                f"The chat template of {self.model_name} rejects a chat: {first_line(error).rstrip('.')}. "
                "Give it the roles and fields that the template takes."
            ) from error

    def _call_format(self, tools: Any) -> CallFormat:
        """Finds, once for each template, the first format in which the template renders a trial call properly."""
        try:
            template = self.tokenizer.get_chat_template(self._template, tools)
        except ValueError:  # None of its named templates fits, which rendering reports.
            return CallFormat()
        if template not in self._call_formats:
            working = (call_format for call_format in CALL_FORMATS if self._renders_calls(call_format, tools))
            self._call_formats[template] = next(working, CallFormat())
        return self._call_formats[template]

    def _renders_calls(self, call_format: CallFormat, tools: Any) -> bool:
        arguments = {"city": "Oslo"}
        call = {"id": "call00001", "type": "function", "function": {"name": MARKER, "arguments": arguments}}
        reply = call_format.apply({"role": "assistant", "content": "", "tool_calls": [call]})
        try:
            text = self._apply_template([{"role": "user", "content": "Hi"}, reply], tools, False)
        except InputError:
            return False
        # A template that expects text prints an object the way Python does.
        return MARKER in text and str(arguments) not in text


def _with_all_thinking_fields(message: Message) -> Message:
    """Copies a message's thinking to each of its usual names, since a template reads only one of them."""
    thinking = named_thinking(message)
    return message | dict.fromkeys(THINKING_FIELDS, thinking) if thinking else message


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if isinstance(arguments, Arguments):
        arguments = arguments.given_as
    elif not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _renamed(tool_or_call: dict[str, Any], name: str) -> dict[str, Any]:
    function = tool_or_call.get("function")
    if isinstance(function, dict):
        return tool_or_call | {"function": function | {"name": name}}
    return tool_or_call | {"name": name}
