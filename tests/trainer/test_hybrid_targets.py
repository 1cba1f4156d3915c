"""A head trains on a target with recurrent layers as it does on any other."""

import pytest

import trainer
from decode import LLM, Eagle3DecodingConfig
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from tests.support import hybrids, learning, tiny
from trainer.cli import main

SMALL_RUN = {
    **{"target.dtype": "float32", "head.taps": [0, 1, 2], "head.draft_vocab_size": 200},
    **{"data.chats": 12, "data.max_length": 64, "data.max_prompt_tokens": 8, "data.max_reply_tokens": 8},
    **{"train.batch_tokens": 128, "train.epochs": 1, "minutes": None},
    **{"validation.prompts": 2, "validation.max_tokens": 8, "validation.times": 1},
}


@pytest.mark.parametrize("family", hybrids.FAMILIES)
def test_a_trained_head_accepts_more_than_an_untrained_one(family, tmp_path):
    target = tiny.load(hybrids.save(tmp_path, family), "float32")
    module = learning.module_for(target, head={"taps": [0, 1, 2], "draft_vocab_size": 300}, depth=2, lr=1e-2)

    def acceptance():
        drafter = HeadDrafter(next(iter(module.heads.values())), TreeShape(2, 2, 4))
        return tiny.acceptance(tiny.decode(target, drafter, learning.PROMPTS, learning.PARAMS)).length

    untrained = acceptance()
    learning.train(module, [learning.own_replies(target)] * 30)
    assert acceptance() > untrained + 0.5


def test_fit_gives_a_head_that_the_runtime_serves(tmp_path):
    model = hybrids.save(tmp_path / "model", "qwen3_5_text")
    trainer.fit("eagle3_smollm135m", tmp_path / "run", {"target.model": str(model), **SMALL_RUN})
    drafted = LLM(model, speculative_config=Eagle3DecodingConfig(speculative_model=tmp_path / "run"), dtype="float32")
    assert drafted.generate([5, 9]).finished


def test_a_dry_run_on_a_cpu_runs_no_kernel_on_its_fake_tensors(tmp_path, capsys):
    model = hybrids.save(tmp_path / "model", "qwen3_5_text")
    keys = [f"--{key}={'null' if value is None else value}" for key, value in SMALL_RUN.items()]
    main.main(["fit", "--recipe", "eagle3_smollm135m", f"--target.model={model}", *keys, "--dry-run"])
    assert "target" in capsys.readouterr().out
