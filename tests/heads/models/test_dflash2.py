"""Tests DFlash 2's convolution against its formula, and that a DFlash head can be continued as one."""

from dataclasses import asdict

import pytest
import torch

from decode import InputError
from decode.core.tree import TreeShape
from heads.formats.native import SavedHead
from heads.models.block_convolution import BlockConvolution
from tests.support import exports, learning, tiny
from trainer.config.loader import load_multi_head_config
from trainer.config.multi_head import SINGLE_HEAD
from trainer.training.head_init import first_head

SLOTS = 4
WIDTH = 6
GROUP_SIZE = 3


@pytest.mark.parametrize("kernel_size", [2, 3])
def test_the_convolution_follows_its_formula_and_stays_inside_each_block(kernel_size):
    torch.manual_seed(0)
    convolution = BlockConvolution(WIDTH, SLOTS, kernel_size, GROUP_SIZE)
    for weight in convolution.parameters():
        weight.data.normal_()
    x = torch.randn(2 * SLOTS, WIDTH)
    deltas = convolution.kernel_projection(x).view(len(x), 2, kernel_size, -1)

    def convolved(values, side):
        result = torch.zeros_like(values)
        for row in range(len(values)):
            for shift in range(min(kernel_size, row % SLOTS + 1)):
                delta = deltas[row, side, shift, torch.arange(WIDTH) // GROUP_SIZE]
                result[row] += (convolution.base_kernel[side, shift] + delta) * values[row - shift]
        return result

    torch.testing.assert_close(convolution(x[None], torch.tanh)[0], convolved(convolved(x, 0).tanh(), 1))


def test_a_dflash_head_continues_as_dflash2_with_the_same_drafts(llama_folder, tmp_path):
    target = tiny.load(llama_folder, "float32")
    earlier = tiny.head(target, kind="dflash", layers=1, block_size=4)
    SavedHead(earlier, None, asdict(TreeShape(3, 2, 6))).save(tmp_path)
    keys = {"target.model": str(llama_folder), "train.warm_start": str(tmp_path), "head.draft_vocab_size": None}
    head = first_head(load_multi_head_config("dflash2_smollm135m.yaml", keys).shared, target.source.spec)
    assert head.config.selector_rank and head.config.conv_kernel_size
    torch.testing.assert_close(exports.logits(head, target), exports.logits(earlier, target))


def test_the_logits_that_choose_the_shortlist_are_trained_by_themselves_too(llama):
    batch = learning.own_replies(llama)
    options = {"kind": "dflash", "layers": 1, "block_size": 5, "draft_vocab_size": None}
    plain = learning.module_for(llama, options)
    selecting = learning.module_for(llama, options | {"selector_rank": 4})
    selecting.heads[SINGLE_HEAD].load_state_dict(plain.heads[SINGLE_HEAD].state_dict(), strict=False)
    torch.testing.assert_close(selecting.losses(batch), 2 * plain.losses(batch))  # A new selector adds nothing.


@pytest.mark.parametrize(("engine", "changes"), [("trtllm", {}), ("vllm", {"selector_rank": 0, "selector_top_k": 16})])
def test_an_engine_that_would_run_only_part_of_it_is_refused(engine, changes, llama, tmp_path):
    with pytest.raises(InputError, match=r"dflash2|both parts"):
        exports.export(tmp_path, llama, engine, "dflash2", **changes)
