"""Tests tuning and `tuning.json`. Timings are made up, except in the tests that run the command or time steps."""

import json
import shutil
from copy import copy

import pytest
import torch

from decode import HeadDecodingConfig, InputError, SamplingParams
from decode.cli.main import main
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.head.tuned_trees import _this_device, save_tuned_trees, tuned_trees
from decode.eval.prompts import Question, write_questions
from decode.eval.step_timing import step_costs
from decode.eval.tune import Trial, climb, neighbours
from decode.model.checkpoint import ModelCheckpoint
from tests.support import tiny
from tests.support.damage import with_each_bit_flipped


@pytest.fixture
def folder(head_folder, tmp_path):
    return shutil.copytree(head_folder, tmp_path / "head")


@pytest.mark.parametrize(("free_rows", "tokens"), [(1, 1), (8, 7), (64, 63)])
@pytest.mark.parametrize("start", [TreeShape(1, 1, 1), TreeShape(3, 4, 7), TreeShape()])
def test_the_climb_ends_where_rows_begin_to_cost(start, free_rows, tokens, llama):
    def trial(shape):
        nodes = min(shape.tokens, sum(shape.top_k**depth for depth in range(1, shape.depth + 1)))
        return Trial(shape, (1 + nodes) ** 0.3, max(1, (shape.tokens + 1) / free_rows) + 0.001 * shape.depth)

    assert climb(start, lambda shapes: list(map(trial, shapes)), tiny.head(llama)).shape.tokens == tokens


def test_no_tree_is_deeper_than_the_head_was_built(llama):
    head = tiny.head(llama, kind="medusa")
    deepest = head.config.max_depth
    assert max(shape.depth for shape in neighbours(TreeShape(deepest, 2, 15), head)) == deepest


def test_the_command_saves_a_tree_for_each_batch_size(llama_folder, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("decode.eval.step_timing.TIMINGS", 1)
    write_questions(tmp_path / "q", [Question("a", ("Hi",))])
    flags = ["--questions", str(tmp_path / "q"), "--max-tokens", "8", "--batch-sizes", "3", "1"]
    main(["tune", "--model", str(llama_folder), "--drafter", str(folder), *flags])
    assert list(tuned_trees(folder, ModelCheckpoint(llama_folder))) == [1, 3] and "Speed-up" in capsys.readouterr().out
    assert tuned_trees(folder, ModelCheckpoint(llama_folder, "bfloat16")) is None


def test_steps_are_timed_in_a_context_that_is_shorter_than_the_timings(llama):
    prompts = [[5] * (llama.max_positions - 6)] * 2
    costs = step_costs(llama, tiny.head(llama), [TreeShape(1, 1, 1), TreeShape(2, 2, 3)], prompts, SamplingParams())
    assert len(costs) == 2 and min(costs) > 0


def test_a_prompt_that_fills_the_context_cannot_be_timed(llama):
    prompts = [[5] * (llama.max_positions - 1)]
    with pytest.raises(InputError, match=r"context of 320 tokens\. Choose shorter --questions"):
        step_costs(llama, tiny.head(llama), [TreeShape(1, 1, 1)], prompts, SamplingParams())


def test_the_engine_drafts_the_tuned_tree_of_each_batch_size(llama, folder, monkeypatch):
    trees, seen = {1: TreeShape(4, 3, 9), 3: TreeShape(2, 1, 2)}, set()
    save_tuned_trees(folder, trees, llama.source)
    propose = HeadDrafter.propose

    def noted(self, batch):
        tree = propose(self, batch)
        seen.add((len(batch.rows), tree.max_depth, tree.size))
        return tree

    monkeypatch.setattr(HeadDrafter, "propose", noted)
    params = [SamplingParams(length, ignore_eos=True) for length in (30, 18, 6, 6)]
    drafter = HeadDecodingConfig(speculative_model=folder).build(llama.source.spec)
    found, plain = (tiny.decode(llama, one, [[5, 9]] * 4, params) for one in (drafter, None))
    assert [request.tokens for request in found] == [request.tokens for request in plain]
    assert seen == {(1, 4, 10), (2, 2, 3), (4, 2, 3)}
    for fields in ({"max_draft_len": 3}, {"use_dynamic_tree": False}):
        asked = HeadDecodingConfig(speculative_model=folder, **fields).build(llama.source.spec)
        asked.prepare(llama, 1)
        assert asked.shape == TreeShape(3, 1, 3)


def test_a_tuning_holds_for_its_own_device_and_weights(llama, folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("decode.drafters.head.tuned_trees.device_name", lambda device: "another")
        save_tuned_trees(folder, {1: TreeShape()}, llama.source)
    assert tuned_trees(folder, llama.source) is None
    path = save_tuned_trees(folder, {1: TreeShape(1, 1, 1)}, llama.source)
    assert len(json.loads(path.read_text())["devices"]) == 2
    assert tuned_trees(tiny.save_head(folder, llama), llama.source) is None


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1, "devices": {"a": {"1": 3}}}'])
def test_a_damaged_tuning_is_explained(text, llama, folder):
    (folder / "tuning.json").write_text(text)
    with pytest.raises(InputError, match=r"cannot be read .* Delete it"):
        tuned_trees(folder, llama.source)


def test_a_later_releases_tuning_is_not_to_be_deleted(llama, folder):
    (folder / "tuning.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade Headstart"):
        tuned_trees(folder, llama.source)


def test_tuning_for_a_large_batch_leaves_a_lone_request_its_tree(llama, folder):
    config = HeadDecodingConfig(speculative_model=folder)
    validated = config.build(llama.source.spec).size_for(1)
    save_tuned_trees(folder, {16: TreeShape(1, 1, 1)}, llama.source)
    drafter = config.build(llama.source.spec)
    drafter.prepare(llama, 1)
    assert [drafter.size_for(size) for size in (1, 16)] == [validated, 2] != [2, 2]
    assert config.single_request_tree(config.load(llama.source.spec), llama.source).tokens + 1 == validated


def write_without_checksum(folder, shape, size=1):
    """Writes the file as the first release did."""
    content = {"format_version": 1, "devices": {_this_device(): {size: shape}}}
    (folder / "tuning.json").write_text(json.dumps(content))


@pytest.mark.parametrize("other", [{"dtype": torch.bfloat16}, {"weights": "int8"}])
def test_a_tuning_holds_for_its_own_precision(other, llama, folder):
    def served():
        drafter = HeadDecodingConfig(speculative_model=folder).build(llama.source.spec)
        drafter.prepare(llama, 1)
        return drafter.shape

    validated = served()
    other_source = copy(llama.source)
    vars(other_source).update(other)
    save_tuned_trees(folder, {1: TreeShape(1, 1, 1)}, other_source)
    assert served() == validated != TreeShape(1, 1, 1)

    write_without_checksum(folder, {"depth": 2, "top_k": 1, "tokens": 2})
    save_tuned_trees(folder, {1: TreeShape(1, 1, 1)}, other_source)
    assert served() == TreeShape(2, 1, 2)

    save_tuned_trees(folder, {1: TreeShape(5, 4, 99)}, llama.source)
    assert served() == TreeShape(5, 4, 99)
    assert HeadDecodingConfig(speculative_model=folder).build(llama.source.spec).size == 100
    assert tuned_trees(folder, other_source) == {1: TreeShape(1, 1, 1)}


def test_a_whole_number_may_be_written_as_a_float(llama, folder):
    write_without_checksum(folder, {"depth": 2, "top_k": 2.0, "tokens": 4})
    assert repr(tuned_trees(folder, llama.source)) == repr({1: TreeShape(2, 2, 4)})


@pytest.mark.parametrize(("top_k", "size"), [(2.5, 1), (True, 1), (None, 1), (float("nan"), 1), (0, 1), (2, 0)])
def test_a_tree_that_cannot_be_drafted_is_refused(top_k, size, llama, folder):
    write_without_checksum(folder, {"depth": 2, "top_k": top_k, "tokens": 4}, size)
    with pytest.raises(InputError, match=r"tuning\.json cannot be read"):
        tuned_trees(folder, llama.source)


def test_no_flipped_bit_gives_another_tree(llama, folder, monkeypatch):
    monkeypatch.setattr("decode.drafters.head.tuned_trees.device_name", lambda device: "a CPU")
    trees = {2: TreeShape(4, 3, 9), 10: TreeShape(2, 1, 2)}
    path = save_tuned_trees(folder, trees, llama.source)
    assert tuned_trees(folder, llama.source) == trees
    for _ in with_each_bit_flipped(path):
        try:
            assert tuned_trees(folder, llama.source) == trees
        except InputError as error:
            assert str(path) in str(error)
