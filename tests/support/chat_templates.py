"""Provides our own chat templates with the structure of well-known families', and two tokenizers for them."""

from dataclasses import dataclass

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

LAST_USER = (
    "{% set seen = namespace(user=-1) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}"
)
# This sets `thought` and `answer`, from a field of the message or from marks in its content.
SPLIT = (
    "{% set parts = m.content.split('</think>') %}"
    "{% set inline = parts[0].replace('<think>', '') if parts | length > 1 else '' %}"
    "{% set thought = (m.reasoning_content or inline) | trim %}{% set answer = parts[-1].lstrip('\\n') %}"
)
JSON_CALLS = (
    "{% for c in m.tool_calls or [] %}[call {{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)
TOOL_LIST = "{% for t in tools %}{{ t | tojson }}{% endfor %}"

# It has headers, trims each turn, writes a call in place of the content, and knows no thinking.
LLAMA3 = (
    "<s>{% if tools %}<|head|>system<|body|>\n\n" + TOOL_LIST + "<|end|>{% endif %}"
    "{% for m in messages %}<|head|>{{ m.role }}<|body|>{{ '\\n\\n' }}"
    "{% if m.tool_calls %}" + JSON_CALLS + "{% else %}{{ m.content | trim }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant<|body|>{{ '\\n\\n' }}{% endif %}"
)
# It keeps thinking only after the last user's turn, and gives the last reply an empty thought if it has none.
QWEN3 = (
    LAST_USER + "{% if tools %}<|head|>system\n" + TOOL_LIST + "<|end|>\n{% endif %}"
    "{% for m in messages %}<|head|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}" + SPLIT
    + "{% if loop.index0 > seen.user and (loop.last or thought) %}<think>\n{{ thought }}\n</think>\n\n{% endif %}"
    "{{ answer }}" + JSON_CALLS + "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|head|>assistant\n{% endif %}"
)  # fmt: skip
# Its prompt closes the thought, as that of a Qwen3.5 that does not think.
QWEN35 = QWEN3 + "{% if add_generation_prompt %}<think>\n\n</think>\n\n{% endif %}"
# Its prompt opens a thought that history never has. It writes calls only where the content is null, and needs their
# arguments as text. A tool's result is followed by the reply, with no header.
R1 = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role == 'user' %}<|user|>{{ m.content }}"
    "{% elif m.role == 'tool' %}<|tool|>{{ m.content }}<|body|>"
    "{% else %}{% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}"
    "{% if m.content is none %}{% for c in m.tool_calls %}"
    "{{ '[call ' + c.function.name + ' ' + c.function.arguments + ']' }}{% endfor %}"
    "{% else %}{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endif %}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|assistant|><think>\n{% endif %}"
)
# It has no end mark: the model stops by writing the next header. Its prompt opens a thought, and a reply without
# one has only the closing mark. It needs the arguments as an object.
GLM = (
    LAST_USER + "<s>{% if tools %}<|system|>" + TOOL_LIST + "{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + SPLIT
    + "{% if thought and loop.index0 > seen.user %}<think>{{ thought }}{% endif %}</think>{{ answer }}"
    "{% for c in m.tool_calls or [] %}[call {{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}]{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|><think>{% endif %}"
)  # fmt: skip
# It ends a whole chat with a second end token, and knows neither tools nor thinking.
PHI = (
    "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% else %}</s>{% endif %}"
)
# Its prompt ends in a space, which SentencePiece merges with the reply's first word.
SPACED = (
    "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '</s>' if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@dataclass(frozen=True)
class Family:
    template: str
    end_tokens: tuple[str, ...] = ("<|end|>", "</s>")


FAMILIES = {
    "llama3": Family(LLAMA3),
    "qwen3": Family(QWEN3),
    "qwen3.5": Family(QWEN35),
    "r1": Family(R1),
    "glm": Family(GLM, ("<|user|>", "<|tool|>", "</s>")),
    "phi": Family(PHI),
    "spaced": Family(SPACED),
}
CONTROL_TOKENS = [f"<|{name}|>" for name in ("head", "body", "end", "system", "user", "assistant", "tool")]


def byte_level(template, merges=(("Ċ", "Ċ"), ("Ġ", "c"), ("o", "d"))):
    """Returns a byte-level BPE tokenizer. By default it merges line breaks, as real ones do."""
    core = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), list(merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return _wrapped(core, template)


def sentencepiece_style(template):
    """Returns a tokenizer that puts a space before a text, adds a BOS, and merges across spaces and line breaks."""
    alphabet = ["▁", "\n", "é", *map(chr, range(33, 127))]
    core = _bpe(alphabet, [("▁", "c"), ("▁", "e"), ("\n", "c"), ("\n", "\n"), ("o", "d")])
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return _wrapped(core, template)


TOKENIZERS = {"byte-level": byte_level, "sentencepiece": sentencepiece_style}


def _bpe(alphabet, merges):
    pieces = ["<s>", "</s>", *alphabet, *map("".join, merges)]
    return Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))


def _wrapped(core, template):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer
