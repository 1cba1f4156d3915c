"""Trains a tiny head without a run around it."""

import lightning as L
import torch

from decode import SamplingParams
from spec_kernels.training.varlen_attention import VarlenMetadata
from tests.support import tiny
from trainer.config.loss import LossConfig
from trainer.config.multi_head import SINGLE_HEAD
from trainer.config.schema import DataConfig, Recipe, TargetConfig, TrainConfig, TreeConfig
from trainer.data.collate import collate
from trainer.data.hidden_states import HiddenStateSource
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
from trainer.training.loss import taps_needed
from trainer.training.module import HeadModule
from trainer.training.unroll import unroll

PROMPTS = [[10 + n, 50, 90 + n, 7][: 2 + n % 3] for n in range(8)]
PARAMS = SamplingParams(max_tokens=21, ignore_eos=True)


def sample_of(request):
    return Sample.of(request.tokens, [n >= request.prompt_length for n in range(len(request.tokens))])


def own_replies(target):
    return collate(list(map(sample_of, tiny.decode(target, None, PROMPTS, PARAMS))))


def readouts(head, target, tokens, anchors, depth):
    """Returns the readouts [K, A, W] of the chains that start at some rows of one text."""
    tokens = torch.as_tensor(tokens).long()
    anchors = torch.as_tensor(anchors)
    rows = [len(tokens) - 1]
    hidden_states = target.read(tokens[:-1], rows, head.taps)
    metadata = (
        VarlenMetadata.causal(rows, tokens.device),
        VarlenMetadata(rows, [len(anchors)], torch.zeros_like(anchors), anchors),
    )
    return torch.stack(unroll(head, hidden_states, tokens[1:], target.embed(tokens[1:]), *metadata, depth))


def module_for(target, head=(), loss=(), **train):
    made = tiny.head(target, scramble=False, **dict(head))
    if not made.config.needs_unrolling:
        loss = dict(loss) | {"features": 0}
        train["depth"] = None
    recipe = Recipe(
        TargetConfig(target.source.name, str(target.dtype).removeprefix("torch.")),
        DataConfig(chats=99),
        made.config,
        TreeConfig(1, 1, 1),
        LossConfig(**dict(loss)),
        TrainConfig(**{"depth": 4} | train),
    )
    hidden_states = HiddenStateSource(target, taps_needed(made, recipe))
    return HeadModule({SINGLE_HEAD: made}, {SINGLE_HEAD: recipe}, hidden_states, Ranks(), steps=1)


def train(module, batches, steps=None):
    """Trains on the batches. The target's hidden states are computed only once for a repeated batch."""
    module.steps = steps or len(batches)
    computed = {}
    complete = module.hidden_states.complete

    def complete_once(batch, *args):
        key = batch.keys[0]
        if key not in computed:
            computed[key] = complete(batch, *args)
        return computed[key]

    module.hidden_states.complete = complete_once
    L.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module, iter(batches))
