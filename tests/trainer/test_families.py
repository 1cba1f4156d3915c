"""Tests that `fit` trains a useful head for each family whose layers or checkpoint are unlike Llama's."""

import pytest

import trainer
from decode.core.stats import SpecDecodeStats
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.prompts import read_questions
from decode.eval.replay import Replay
from heads.formats.native import SavedHead
from tests.support import exports, families, hybrids, learning, tiny
from trainer.run_dir import RunDir

ATTENTION_ONLY = ["gpt_oss", "gemma3", "gemma4", "mistral3", "qwen3_vl"]
# With large weights, a random model's text is so chaotic that seconds of training teach nothing about new prompts.
PREDICTABLE = {"initializer_range": 0.01, "sharpness": 25}
TAPS = [1, 2]
SMALL_RUN = {
    **{"target.dtype": "float32", "head.taps": TAPS, "head.draft_vocab_size": None},
    **{
        "data.chats": 56,
        "data.max_prompt_tokens": 3,
        "data.temperature": 1,
        "data.max_reply_tokens": 64,
        "train.feature_cache_gib": 1,
    },
    **{"train.epochs": 4, "train.depth": 1, "train.batch_tokens": 512, "train.checkpoint_steps": 100},
    **{"validation.prompts": 16, "validation.times": 1, "validation.timed_prompts": 1},
}


def weaken_sublayers(tensors):
    """Gemma 4 norms each sublayer's output, so small matrices alone do not make it small."""
    for name, weight in tensors.items():
        if ".post_" in name:
            weight *= 0.01


def save(folder, family):
    if family in hybrids.FAMILIES:
        return hybrids.save(folder, family, **PREDICTABLE)
    tiny.save_model(folder, family, num_hidden_layers=3, **PREDICTABLE, **families.SUPPORTED[family])
    if family == "gemma4":
        exports.edit_tensors(folder, weaken_sublayers)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", [*ATTENTION_ONLY, *hybrids.FAMILIES])
def test_a_trained_head_accepts_more_than_an_untrained_one_on_held_out_prompts(family, recipe_file, tmp_path):
    model = save(tmp_path / "model", family)
    run = RunDir(tmp_path / "run")
    trainer.fit(recipe_file, run.path, {"target.model": str(model), **SMALL_RUN})

    target = tiny.load(model, "float32")
    prompts = [question.prompt(target.source) for question in read_questions(run.questions)]
    replay = Replay.generate(target, prompts, learning.PARAMS, TAPS)
    untrained, trained = (
        SpecDecodeStats.of(step.emitted for step in replay.steps(HeadDrafter(head, TreeShape(3, 3, 9)))).length
        for head in (
            tiny.head(target, scramble=False, taps=TAPS, draft_vocab_size=None),
            SavedHead.load(run.path).head,
        )
    )
    assert trained > untrained + 0.1
