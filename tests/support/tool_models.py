"""Provides our own chat templates that write tool calls as well-known families do, and a tiny model to serve them."""

from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from decode import LLM
from decode.core.request import Request
from decode.model.tokenizer import ChatFormat
from tests.support import tiny
from tests.support.serving import BATCH, connect, serving

SPECIAL_MARKS = ["[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|channel|>", "<|message|>", "<|end|>", "<|start|>"]
SPECIAL_MARKS += ["<|constrain|>"]
PLAIN_MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
ARGUMENTS = "{{ c.function.arguments | tojson }}"
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the forecast.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"enum": ["Oslo", "Tromsø"]},
                "days": {"type": "integer", "minimum": 1, "maximum": 9},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def template(calls, thinks=False, prompt_end=""):
    """Returns a template in which `calls` writes the tool calls of the message `m`."""
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}" if thinks else ""
    return (
        "{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}: " + thinking + "{{ m.content }}"
        "{% if m.tool_calls %}" + calls + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: " + prompt_end + "{% endif %}"
    )


def each_call(text):
    return "{% for c in m.tool_calls %}" + text + "{% endfor %}"


JSON_CALL = '{"name": "{{ c.function.name }}", "arguments": ' + ARGUMENTS + "}"
HERMES_CALLS = each_call("<tool_call>\n" + JSON_CALL + "\n</tool_call>")
XML_PARAMETERS = (
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}"
)
FIRST_CALL = "{% set c = m.tool_calls[0] %}"
THINKING_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
TEMPLATES = {
    "hermes": template(HERMES_CALLS, thinks=True, prompt_end=THINKING_SWITCH),
    "hermes_list": (Path(__file__).parents[2] / "examples" / "smollm2_tools.jinja").read_text(),
    "qwen_xml": template(
        each_call("<tool_call>\n<function={{ c.function.name }}>\n" + XML_PARAMETERS + "</function>\n</tool_call>"),
        thinks=True,
        prompt_end="<think>\n",
    ),
    "llama3": template(FIRST_CALL + JSON_CALL.replace('"arguments"', '"parameters"')),
    "mistral": template(each_call("[TOOL_CALLS]{{ c.function.name }}[ARGS]" + ARGUMENTS)),
    "mistral_list": template("[TOOL_CALLS][" + each_call(JSON_CALL + "{{ '' if loop.last else ', ' }}") + "]"),
    "gpt_oss": "Reasoning: {{ reasoning_effort or 'medium' }}"
    + template(FIRST_CALL + " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>" + ARGUMENTS),
}


def tokenizer():
    made = tiny.tokenizer()
    made.add_tokens(SPECIAL_MARKS, special_tokens=True)
    made.add_tokens(PLAIN_MARKS)
    return made


def load(folder, **options):
    vocab_size = tiny.VOCAB_SIZE + len(SPECIAL_MARKS) + len(PLAIN_MARKS)
    tiny.save_model(folder, vocab_size=vocab_size, max_position_embeddings=4096, num_hidden_layers=1)
    return LLM(folder, tokenizer(), dtype="float64", max_batch_size=BATCH, **options)


@contextmanager
def client_for(llm, chat_template, **settings):
    """Serves the model with this template, and yields an `openai` client."""
    source = llm.engine_thread.engine.target.source
    source.chat = ChatFormat("tiny", llm.tokenizer, chat_template)
    with serving(llm, **settings) as (url, _), connect(url) as client:
        yield client


@contextmanager
def replying(llm, text):
    """Makes every reply this text. It yields a list that gains the text of each prompt."""
    script = [*llm.tokenizer.encode(text), tiny.EOS]
    prompts = []
    emit = Request.emit

    def emit_script(request, tokens, *others):
        start = len(request.reply)
        if not start:
            prompts.append(llm.tokenizer.decode(request.tokens))
        return emit(request, script[start : start + len(tokens)], *others)

    with patch.object(Request, "emit", emit_script):
        yield prompts
