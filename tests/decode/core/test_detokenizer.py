"""Text streams as soon as it is sure, and is never taken back."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from decode.core.detokenizer import BYTE_OF
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from tests.support import tiny

TEXT = "naïve 漢字 🙂 a  la\n漢 \ufffd end"
SPELLING = {byte: letter for letter, byte in BYTE_OF.items()}


def wrapped(pieces, merges, **options):
    vocabulary = {piece: n for n, piece in enumerate(["<s>", "</s>", *pieces, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    for name, part in options.items():
        setattr(core, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


def byte_level():
    """Builds a tokenizer with tokens that end one character and begin the next."""
    merges = [(SPELLING[a], SPELLING[b]) for a, b in (b"\xa2\xe5", b" \xf0", b"\x82 ")]
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return wrapped(sorted(splitter.alphabet()), merges, pre_tokenizer=splitter, decoder=decoders.ByteLevel())


def llama2():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁navel\ufffd"]
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return wrapped(pieces, [("▁", "a"), ("▁", "e")], normalizer=spaces, decoder=decoders.Sequence(steps))


def t5():
    parts = {"pre_tokenizer": pre_tokenizers.Metaspace(), "decoder": decoders.Metaspace()}
    return wrapped(sorted({*TEXT, "▁"}), [("▁", "a"), ("▁", "e")], **parts)


def begin(tokenizer, prompt=(0,), **options):
    return Request(prompt, SamplingParams(10**4, **options), tokenizer, set(), 10**4)


def stream(request, tokens, run=1):
    """Returns the settled text after each run of tokens."""
    shown = []
    for start in range(0, len(tokens), run):
        if not request.finish_reason:
            request.emit(tokens[start : start + run])
            shown.append(request.settled_text)
    assert all(request.text.startswith(text) for text in shown)
    return shown


@pytest.mark.parametrize("build", [byte_level, llama2, t5])
def test_runs_of_any_length_join_to_the_text(build):
    tokenizer = build()
    for text in (TEXT, TEXT[6:], TEXT[11:]):
        tokens = tokenizer.encode(text)
        tokens.insert(3, tiny.EOS)  # skipped, perhaps inside a character
        for run in range(1, 9):
            assert stream(begin(tokenizer), tokens, run)[-1] == text


@pytest.mark.parametrize("build", [llama2, t5])
def test_a_continuation_keeps_its_first_space(build):
    tokenizer = build()
    assert stream(begin(tokenizer, tokenizer.encode("a")), tokenizer.encode("a la"))[-1] == " a la"


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("build", [byte_level, t5])
def test_any_tokens_give_what_the_tokenizer_decodes(build, skip):
    tokenizer, rng = build(), random.Random(0)
    for _ in range(30):
        tokens = rng.choices(range(len(tokenizer) + 2), k=30)  # a model's vocabulary may be padded
        request = begin(tokenizer, [len(tokenizer)], skip_special_tokens=skip)
        stream(request, tokens)
        assert request.text == tokenizer.decode(tokens, skip_special_tokens=skip)


def test_only_parts_of_characters_and_of_stop_strings_are_held_back():
    tokenizer = tiny.tokenizer()
    request = begin(tokenizer, stop=["aab", "é!"])
    shown = stream(request, tokenizer.encode("xaaacéaab."))
    assert shown == ["x", "x", "x", "xa", "xaaac", "xaaac", "xaaac", "xaaacé", "xaaacé", "xaaacé"]
    assert (request.text, request.stop_reason) == ("xaaacé", "aab")
    kept = begin(tokenizer, stop="aab", include_stop_str_in_output=True)
    assert stream(kept, tokenizer.encode("aab.")) == ["a", "aa", "aab"]


def test_what_was_held_back_comes_out_at_the_end():
    tokenizer = tiny.tokenizer()
    request = Request([0], SamplingParams(3, stop="ab"), tokenizer, set(), 99)
    assert stream(request, tokenizer.encode("xa漢")) == ["x", "x", "xa\ufffd"]


def test_a_stop_string_within_min_tokens_stays_passed():
    tokenizer = tiny.tokenizer()
    request = begin(tokenizer, stop=["b", "abc"], min_tokens=2)
    assert stream(request, tokenizer.encode("abxyb."))[-1] == "abxy"


@pytest.mark.parametrize(("build", "piece"), [(byte_level, SPELLING[0xE6]), (llama2, "<0x80>")])
def test_invalid_bytes_cost_a_fixed_amount_each_and_unread_text_nothing(build, piece, monkeypatch):
    tokenizer, decoded = build(), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: decoded.extend(ids) or decode(ids, **options))
    tokens = [tokenizer.convert_tokens_to_ids(piece)] * 5000
    begin(tokenizer).emit(tokens)
    assert not decoded
    shown = stream(begin(tokenizer, stop="never"), tokens)
    assert all(len(text) >= count for count, text in enumerate(shown))
    assert len(decoded) < 2 * len(tokens)
