"""Tests that `trainer data`, `fit` and the server all turn a chat into the tokens that transformers gives."""

import copy
import json
import random
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from types import SimpleNamespace

import pytest
import sentencepiece
import torch

from decode import LLM, InputError
from decode.model.tokenizer import ChatFormat, load_tokenizer
from decode.server.config import Settings
from decode.server.errors import ApiError
from decode.server.preprocess import Preprocessor
from decode.server.protocol.chat import ChatBody
from spec_common.data.row_formats import parse_row
from tests.support import tiny
from tests.support.chat_templates import FAMILIES, TOKENIZERS, byte_level
from trainer.cli import show_data
from trainer.config.loader import load_multi_head_config
from trainer.data import chat_samples
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.data.shards import Sample, read_shard, write_shard
from trainer.data.sources import UserData
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir

CHATS = 12
WORDS = ("cod", "eel", "café", "reef?", '"tide"', "a\nb", "12")
THINKING_NAMES = ("reasoning_content", "reasoning", "thinking", "inline")
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "", "parameters": {}}}]
HI = {"role": "user", "content": "Hi"}


@dataclass
class Turn:
    role: str
    words: str
    thought: str = ""
    thinking_name: str = "inline"
    arguments: dict | None = None

    def as_data(self):
        """Returns the message as OpenAI's API or a data set would have it."""
        message = {"role": self.role, "content": self.words or None}
        if self.thought and self.thinking_name == "inline":
            message["content"] = f"<think>\n{self.thought}\n</think>\n\n{self.words}"
        elif self.thought:
            message[self.thinking_name] = self.thought
        if self.arguments:
            message["tool_calls"] = [{"type": "function", "function": {"name": "tide", "arguments": self.as_text}}]
        return message

    def as_request(self):
        """Returns the message as a client would send it, which has an id on each call and no key `thinking`."""
        message = {"reasoning" if key == "thinking" else key: value for key, value in self.as_data().items()}
        for call in message.get("tool_calls", ()):
            call["id"] = "call_1"
        return message

    def for_transformers(self, family):
        """Returns the message in the form that the family's template is written for."""
        message = {"role": self.role, "content": self.as_data()["content"] or ""}
        if self.thinking_name != "inline":
            message["reasoning_content"] = self.thought
        if self.arguments and family == "r1" and not message["content"]:
            # transformers cannot pass the null content that this template needs, so the call is spelt out.
            message["content"] = f"[call tide {self.as_text}]"
        elif self.arguments:
            message["tool_calls"] = [{"function": {"name": "tide", "arguments": self.arguments}}]
        return message

    @property
    def as_text(self):
        return json.dumps(self.arguments, separators=(",", ":"))


def random_chat(generator, number):
    def words():
        return " ".join(generator.choices(WORDS, k=generator.randint(1, 2)))

    def reply(words_said, arguments=None):
        thought = f"hm {words()}" if number % 3 and generator.random() < 0.7 else ""
        return Turn("assistant", words_said, thought, generator.choice(THINKING_NAMES), arguments)

    has_tools = number % 2 == 1
    chat = [Turn("system", words())] if generator.random() < 0.5 else []
    for _ in range(generator.randint(1, 3)):
        chat.append(Turn("user", f"{number} {words()}"))
        if has_tools and generator.random() < 0.6:
            chat += [reply("", {"pier": generator.randint(1, 9)}), Turn("tool", words())]
        chat.append(reply(words()))
    return chat, TOOLS if has_tools else None


class Reference:
    """Gives the right tokens for a chat, from transformers alone."""

    def __init__(self, family, tokenizer, chat, tools):
        self.family = family
        self.tokenizer = tokenizer
        self.chat = chat
        self.tools = tools
        self.reply_places = [n for n, turn in enumerate(chat) if turn.role == "assistant"]

    def render(self, chat, **options):
        messages = [turn.for_transformers(self.family) for turn in chat]
        return self.tokenizer.apply_chat_template(messages, tools=self.tools, return_dict=False, **options)

    def prompt(self, place, **options):
        return self.render(self.chat[:place], add_generation_prompt=True, **options)

    def with_reply(self, place):
        """Returns the whole chat up to the reply's end token, as the model would generate it after its prompt."""
        history, reply = self.chat[:place], self.chat[place]
        unthinking = Turn("assistant", reply.words, arguments=reply.arguments)
        prompt = self.prompt(place, tokenize=False)
        text = self.render([*history, unthinking if self.family == "qwen3.5" else reply], tokenize=False)
        if self.family == "r1" and prompt.endswith("<think>\n"):
            answer = unthinking.for_transformers("r1")["content"]
            text = f"{prompt}{reply.thought}\n</think>\n\n{answer}</s>"
        if self.family == "glm":
            text = prompt + text.removeprefix(prompt.removesuffix("<think>")).removeprefix("<think>")
            text += "<|tool|>" if reply.arguments else "<|user|>"
        text = text.removesuffix("\n</s>" if self.family == "phi" else "\n")
        assert text.startswith(prompt)
        return self.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("roomy"), num_hidden_layers=1, max_position_embeddings=1024)
    with LLM(folder, dtype="float64") as made:
        yield made


@pytest.fixture
def target_with(llm, monkeypatch):
    """Gives one loaded model another tokenizer, which is much quicker than loading a model for each."""

    def change(tokenizer, end_tokens=("</s>",)):
        target = llm.engine_thread.engine.target
        source = copy.copy(target.source)
        source.tokenizer = tokenizer
        source.chat = ChatFormat(source.name, tokenizer)
        source.eos_ids = set(tokenizer.convert_tokens_to_ids(list(end_tokens)))
        monkeypatch.setattr(target, "source", source)
        monkeypatch.setattr(target, "eos_ids", source.eos_ids)
        monkeypatch.setattr(show_data, "ModelCheckpoint", lambda *_, **__: source)
        monkeypatch.setattr(show_data, "load_target", lambda _: target)
        return target

    return change


@pytest.fixture
def data(recipe_file, tmp_path, capsys):
    """Saves rows, and gives the samples of `trainer data --json` and those that `fit` writes."""

    def recipe_for(rows, replies):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {"path": str(path), "replies": replies, "max_length": 1000, "chats": None, "max_reply_tokens": 3}
        return load_multi_head_config(recipe_file, {"data": settings, "train": {"batch_tokens": 1000}}).shared

    def shown(rows, replies="data"):
        show_data.show(recipe_for(rows, replies), as_json=True)
        printed, made.log = capsys.readouterr()
        return [(row["input_ids"], row["loss_mask"]) for row in map(json.loads, printed.splitlines())]

    def fitted(target, rows, replies="data", generate_replies=None):
        recipe = recipe_for(rows, replies)
        preparation = Preparation(recipe, HiddenStateSource(target, []), made.run, Ranks())
        if generate_replies:
            preparation.generator.generate_replies = generate_replies
        samples = preparation.samples(UserData(recipe, target.source), [])
        made.log, made.hash = capsys.readouterr().err, samples.hash
        return [(sample.tokens.tolist(), sample.supervised.int().tolist()) for sample in samples]

    made = SimpleNamespace(shown=shown, fitted=fitted, run=RunDir(tmp_path / "run"))
    return made


def learnt_spans(samples):
    """Yields each run of labels, as its sample up to the run's end and the place where the run begins."""
    for ids, mask in samples:
        start = 0
        for is_learnt, run in groupby(mask):
            end = start + len(list(run))
            if is_learnt:
                yield ids[:end], start
            start = end


def ending_at_once(jobs):
    return ((tag, [tiny.EOS]) for tag, _, _ in jobs)


def served_prompt(preprocessor, messages, tools):
    body = json.dumps({"messages": messages, "tools": tools, "max_tokens": 1})
    [output] = preprocessor.prepare(ChatBody, bytearray(body.encode()), lambda _: None).outputs
    return list(output.prompt_token_ids)


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_preview_fit_and_the_server_agree_with_transformers(family, kind, llm, target_with, data):
    tokenizer = TOKENIZERS[kind](FAMILIES[family].template)
    target = target_with(tokenizer, FAMILIES[family].end_tokens)
    generator = random.Random(f"{family} {kind}")
    references = [Reference(family, tokenizer, *random_chat(generator, number)) for number in range(CHATS)]
    rows = [{"messages": [turn.as_data() for turn in one.chat], "tools": one.tools} for one in references]
    replies = [(one, place) for one in references for place in one.reply_places]
    prompts = [one.prompt(place) for one, place in replies]
    wholes = [one.with_reply(place) for one, place in replies]

    samples = data.fitted(target, rows)
    spans = list(learnt_spans(samples))
    assert [ids for ids, _ in spans] == wholes
    for (ids, start), prompt in zip(spans, prompts, strict=True):
        # The labels begin at the first token that the served prompt does not have, which may span the boundary.
        assert ids[:start] == prompt[:start]
        assert start == len(prompt) or (start == len(prompt) - 1 and ids[start] != prompt[start])

    thoughts = [(one, one.chat[place].thought) for one, place in replies]
    texts = [tokenizer.decode(ids[start:]) for ids, start in spans]
    lost = {id(one) for (one, thought), text in zip(thoughts, texts, strict=True) if thought not in text}
    assert (f"thinking that the template leaves out: {len(lost)}\n" in data.log) == bool(lost)
    assert data.shown(rows) == samples

    rewritten = data.fitted(target, rows, "target", ending_at_once)
    assert [ids[:-1] for ids, _ in rewritten] == prompts

    preprocessor = Preprocessor(llm.engine_thread, Settings("model", response_template="hermes"), 4)
    for (one, place), prompt in zip(replies, prompts, strict=True):
        messages = [turn.as_request() for turn in one.chat[:place]]
        if one.tools and "tools" not in FAMILIES[family].template:
            with pytest.raises(ApiError, match="no place for tools"):
                served_prompt(preprocessor, messages, one.tools)
        else:
            assert served_prompt(preprocessor, messages, one.tools) == prompt


def learnt_texts(family, *messages):
    tokenizer = byte_level(FAMILIES[family].template, merges=())
    source = SimpleNamespace(chat=ChatFormat(family, tokenizer))
    eos_ids = set(tokenizer.convert_tokens_to_ids(list(FAMILIES[family].end_tokens)))
    found = chat_samples.transcripts(source, parse_row(list(messages))[0], eos_ids)
    return [[tokenizer.decode(ids[start:]) for ids, start in learnt_spans([sample])] for sample in found]


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("r1", {"content": "<think>\nHm\n</think>\n\nCod"}, "Hm\n</think>\n\nCod</s>"),
        ("r1", {"content": "Hm\n</think>\n\nCod"}, "Hm\n</think>\n\nCod</s>"),
        ("r1", {"content": "Cod"}, "\n</think>\n\nCod</s>"),
        (
            "r1",
            {"thinking": "Hm", "tool_calls": [{"name": "tide", "arguments": {"at": "é"}}]},
            'Hm\n</think>\n\n[call tide {"at": "é"}]</s>',
        ),
        ("qwen3.5", {"content": "Cod", "reasoning_content": "Hm"}, "Cod<|end|>"),
        ("glm", {"content": "Cod"}, "</think>Cod<|user|>"),
        ("glm", {"content": "Say </s> now"}, "</think>Say </s> now<|user|>"),
        ("glm", {"tool_calls": [{"name": "tide", "arguments": '{"at": 1}'}]}, "</think>[call tide at=1]<|tool|>"),
        ("phi", {"content": "Say <|end|> now"}, "Say <|end|> now<|end|>"),
    ],
)
def test_a_reply_is_learnt_as_the_model_would_generate_it(family, reply, expected):
    assert learnt_texts(family, HI, {"role": "assistant"} | reply) == [[expected]]


def test_a_second_end_token_does_not_split_a_chat_into_samples():
    reply = {"role": "assistant", "content": "Hey"}
    assert learnt_texts("phi", HI, reply, HI, reply) == [["Hey<|end|>", "Hey<|end|>"]]


def test_all_that_a_template_leaves_out_is_counted(target_with, data):
    only_tools = "{{ tools | tojson }}{% set messages = messages | selectattr('role', 'in', ['user', 'assistant']) %}"
    call = {"role": "assistant", "content": "Wait", "tool_calls": [{"name": "tide"}]}
    messages = [{"role": "system", "content": "Hi"}, HI, call, {"role": "tool", "content": "Hi"}]
    rows = [{"messages": messages, "tools": TOOLS}, {"prompt": "Ho", "completion": "Hey"}]
    data.fitted(target_with(byte_level(only_tools + tiny.CHATML)), rows)
    assert [line for line in data.log.splitlines() if line.endswith(": 1")] == [
        "Chats with system prompts that the template leaves out: 1",
        "Chats with tool calls that the template leaves out: 1",
        "Chats with tool results that the template leaves out: 1",
        "Last turns without a reply dropped: 1",
    ]
    data.fitted(target_with(byte_level(tiny.CHATML)), rows)
    assert "Chats with tools that the template leaves out: 1" in data.log
    data.fitted(target_with(byte_level(FAMILIES["llama3"].template)), rows)
    assert "Chats with text beside a tool call that the template leaves out: 1" in data.log
    reply = {"role": "assistant", "content": "Hey", "reasoning": {"summary": "Hm"}}
    data.fitted(target_with(byte_level(FAMILIES["qwen3"].template)), [{"messages": [HI, reply]}])
    assert "Chats with thinking that the template leaves out: 1" in data.log


def test_the_target_generates_no_reply_where_the_weight_is_zero(target_with, data):
    target = target_with(byte_level(tiny.CHATML))
    messages = [HI, {"role": "assistant", "content": "Wrong", "weight": 0}, {"role": "user", "content": "No"}]
    [(ids, mask)] = samples = data.fitted(target, [{"messages": messages}], "target")
    assert ids[: mask.index(1)] == target.source.chat.ids(messages)
    assert "Replies with a weight of 0, which are context only: 1" in data.log
    assert data.shown([{"messages": messages}], "target") == samples


def test_the_preview_has_the_same_replies_that_fit_generated(target_with, data):
    target = target_with(byte_level(FAMILIES["r1"].template))
    rows = [{"prompt": ["Name a fish", "Another"]}, {"prompt": "Hi"}]
    samples = data.fitted(target, rows, "target")
    assert len(samples) == 3
    assert sorted(data.shown(rows, "target")) == sorted(samples)


@pytest.mark.parametrize("replies", ["data", "target"])
def test_a_run_of_the_first_release_resumes_on_its_own_shards(replies, target_with, data):
    rows = [{"prompt": "Hi", "completion": "Hey"}]
    target = target_with(byte_level(tiny.CHATML))
    earlier = data.fitted(target, rows, replies)
    [path] = data.run.data.iterdir()
    write_shard(path, [Sample(*(part.clone() for part in sample)) for sample in read_shard(path)], key="")
    torch.save({"format_version": 3, "data_hash": f"{target.weights_hash} {data.hash}"}, data.run.checkpoint)
    stored = path.read_bytes()

    assert data.fitted(target_with(byte_level("Now " + tiny.CHATML)), rows, replies) == earlier
    assert path.read_bytes() == stored
    assert "An earlier release began this run" in data.log


def test_pinning_the_clock_keeps_every_named_template():
    dated = "{{ strftime_now('%Y') }} "
    tokenizer = byte_level({"default": dated + "plain", "tool_use": dated + "tools"})
    chat_samples.pin_clock(SimpleNamespace(tokenizer=tokenizer), datetime(1999, 1, 1))
    chat = ChatFormat("named", tokenizer)
    assert (chat.text([HI]), chat.text([HI], TOOLS)) == ("1999 plain", "1999 tools")


@pytest.mark.parametrize("filename", ["chat_template.json", "processor_config.json"])
def test_a_template_that_is_stored_for_the_processor_is_used(filename, tmp_path):
    tiny.tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / filename).write_text(json.dumps({"chat_template": tiny.CHATML}))
    assert load_tokenizer(str(tmp_path)).chat_template == tiny.CHATML
    (tmp_path / filename).write_text("[")
    with pytest.raises(InputError, match=f"{filename} is not a JSON object"):
        load_tokenizer(str(tmp_path))


def test_a_model_without_a_template_says_so_once(capsys):
    chat = ChatFormat("base", tiny.tokenizer(None))
    assert chat.text([HI, HI]) == chat.text([HI, HI]) == "Hi\n\nHi"
    assert capsys.readouterr().err.count("base has no chat template") == 1


def test_a_model_with_only_a_sentencepiece_file_loads_or_names_the_cause(tmp_path, monkeypatch):
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["cod eel reef", "tide cod"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=20,
            minloglevel=2,
        )
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode("cod tide")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    assert load_tokenizer(str(tmp_path)).encode("cod tide", add_special_tokens=False) == expected

    (tmp_path / "tokenizer.model").write_bytes(b"\xff cut short")
    with pytest.raises(InputError, match="cannot be read as a SentencePiece model"):
        load_tokenizer(str(tmp_path))
    monkeypatch.setattr("spec_common.errors.is_installed", lambda _: False)
    with pytest.raises(InputError, match="pip install sentencepiece"):
        load_tokenizer(str(tmp_path))
