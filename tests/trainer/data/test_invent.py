"""Tests the prompts that the target invents from the seed tasks."""

from collections import Counter

import pytest
import torch

from tests.support import tiny
from trainer.config.loader import load_multi_head_config
from trainer.data.generation import invent
from trainer.data.generation.invent import Outline, PromptInventor
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.prepare import Preparation
from trainer.distributed.collectives import Ranks
from trainer.run_dir import RunDir


@pytest.fixture
def inventor(llama):
    return PromptInventor(llama.source, uses_tasks=True, max_prompt_tokens=200, max_length=2000)


def preparation(recipe_file, target, folder, **keys):
    recipe = load_multi_head_config(recipe_file, {"data.invent": "tasks", "data.max_length": 256} | keys).shared
    return Preparation(recipe, HiddenStateSource(target, [6]), RunDir(folder), Ranks())


def test_every_task_is_drawn_and_every_slot_is_filled(inventor):
    outlines = inventor.outlines(seed=0, shard=0, count=2000)
    assert Counter(outline.category for outline in outlines).keys() == invent._seeds()["tasks"].keys()
    for outline in outlines:
        assert "{" not in outline.opening + outline.closing.replace(invent.OTHERS, "") + "".join(outline.follow_ups)
        assert not outline.opening.endswith(" ")  # A token carries the space before it.


def test_a_cut_passage_ends_with_a_whole_sentence_and_other_prompts_quote_it(inventor):
    outlines = [Outline(100, "summary", "Sum up:\nIt"), Outline(100, "question", "He", "\n{others}\nWho?")]
    continuations = [" rained. Then it".ljust(100, "x"), " left"]
    written = (
        inventor.prompt(outline) + inventor.tokenizer.encode(text)
        for outline, text in zip(outlines, continuations, strict=True)
    )
    chats = inventor.chats(outlines, written)
    assert [chat.messages[0]["content"] for chat in chats] == ["Sum up:\nIt rained.", "He left\nIt rained.\nWho?"]


def test_more_chats_begin_with_the_same_ones(recipe_file, llama, tmp_path):
    few = preparation(recipe_file, llama, tmp_path / "few").generate_chats(64)
    assert preparation(recipe_file, llama, tmp_path / "more").generate_chats(100)[: len(few)] == few


def test_second_turns_become_samples(recipe_file, llama, tmp_path):
    made = preparation(recipe_file, llama, tmp_path)
    chats = [chat for chat, _ in made.generate_chats(100)]
    texts = [llama.source.tokenizer.decode(sample.tokens) for sample in made.samples(chats, [])]
    follow_ups = [chat.follow_ups[0] for chat in chats if chat.follow_ups]
    assert sum(any(f"user\n{follow_up}" in text for follow_up in follow_ups) for text in texts) > 1


def test_the_fastest_precision_generates_with_a_rounded_copy_that_a_resumed_run_does_not_load(
    recipe_file, llama_folder, tmp_path
):
    target = tiny.load(llama_folder, "float32")
    first, resumed = (preparation(recipe_file, target, tmp_path, **{"data.precision": "fastest"}) for _ in range(2))
    assert first.generate_chats(8) == resumed.generate_chats(8)
    assert first.local_generator.target.source.weight_dtype == torch.int8
    assert target.source.weight_dtype is None
    assert resumed.local_generator.target is None
