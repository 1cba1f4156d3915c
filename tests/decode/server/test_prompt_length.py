"""The server's lower bounds on a prompt's length never exceed the true length, and come close enough to be of use."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from decode.model.tokenizer import ChatFormat
from decode.server.prompt_length import PIECE_CHARACTERS, ChatLength, TextLength, tokens_per_message
from tests.support import tiny

WORDS = ["the", " tide", " comet", "a" * 40, " " * 70, "\n", "漢字", "é", "e\u0301", "\x04", "12", "▁", "<t>", "<eat>"]
KINDS = ("byte-level", "missing bytes", "NFC", "byte fallback", "collapses spaces")


def train(kind):
    core = Tokenizer(models.BPE(byte_fallback=kind == "byte fallback"))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = []
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind == "missing bytes":
        alphabet = []
    elif kind == "NFC":
        core.normalizer = normalizers.NFC()
    elif kind == "byte fallback":
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        alphabet = []
        specials = [f"<0x{byte:02X}>" for byte in range(256)]
    elif kind == "collapses spaces":
        core.normalizer = normalizers.Replace("  ", "")
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, special_tokens=specials, show_progress=False
    )
    core.train_from_iterator([word for word in WORDS if word != "\x04"] * 3, trainer)
    core.add_special_tokens(["<t>", AddedToken("<eat>", lstrip=True, rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("kind", KINDS)
def test_no_bound_exceeds_the_number_of_tokens(kind):
    tokenizer = train(kind)
    length = TextLength(tokenizer)
    rng = random.Random(0)
    texts = ["".join(rng.choices(rng.sample(WORDS, 3), k=rng.randrange(30))) for _ in range(200)]
    texts += [word * (2 * PIECE_CHARACTERS // len(word)) for word in ("a", " ", "\x04", " tide", "e\u0301", "<t>")]
    texts += [" " * 9000 + "<eat>" + "\n" * 9000]
    for text in texts:
        bounds = [length.quick_bound(text), *length.running_bounds(text)]
        assert max(bounds) <= len(tokenizer.encode(text)), text[:80]


@pytest.mark.parametrize("kind", KINDS)
def test_the_bounds_of_prose_are_near_its_length(kind):
    tokenizer = train(kind)
    length = TextLength(tokenizer)
    text = " tide comet" * 1000
    tokens = len(tokenizer.encode(text))
    assert max(length.running_bounds(text)) > 0.9 * tokens
    if kind == "collapses spaces":
        assert length.quick_bound(text) == 0
    else:
        assert length.quick_bound(text) > 0.9 * tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_chats_bound_counts_the_users_texts_and_never_exceeds_its_tokens(kind):
    tokenizer = train(kind)
    tokenizer.chat_template = "{% for m in messages %}<t> the{{ m.content.split('12')[-1] | trim }}<t>{% endfor %}"
    chat = ChatFormat("tiny", tokenizer)
    length = ChatLength(chat, TextLength(tokenizer))
    rng = random.Random(0)
    for _ in range(50):
        messages = []
        for role in rng.choices(["user", "assistant"], k=rng.randrange(1, 9)):
            words = [word for word in WORDS if word != "12" or role == "assistant"]
            messages.append({"role": role, "content": "".join(rng.choices(words, k=rng.randrange(9)))})
        assert length.bound(messages, enough=10**6) <= len(chat.ids(messages))
    if kind != "collapses spaces":
        assert length.bound([{"role": "user", "content": " tide" * 100}], enough=10**6) > 90


@pytest.mark.parametrize(
    ("template", "expected"),
    [(tiny.CHATML, 4), (tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"), 1), (None, 1)],
)
def test_a_message_costs_the_template_tokens_of_its_cheapest_role(template, expected):
    assert tokens_per_message(ChatFormat("tiny", tiny.tokenizer(template))) == expected
