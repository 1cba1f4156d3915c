"""Training without a run around it."""

import lightning as L

from decode import SamplingParams
from tests import tiny
from trainer.data.batches import collate
from trainer.data.shards import Sample
from trainer.features import FeatureSource
from trainer.loss import LossConfig
from trainer.module import HeadModule
from trainer.recipe import SOLE_HEAD, DataConfig, Recipe, TargetConfig, TrainConfig, TreeConfig

PROMPTS = [[10 + n, 50, 90 + n, 7][: 2 + n % 3] for n in range(8)]
PARAMS = SamplingParams(max_tokens=21, ignore_eos=True)


def sample_of(request):
    return Sample.of(request.tokens, [n >= request.prompt_length for n in range(len(request.tokens))])


def own_replies(target):
    return collate(list(range(8)), list(map(sample_of, tiny.decode(target, None, PROMPTS, PARAMS))))


def module_for(target, head=(), loss=(), **train):
    made = tiny.head(target, scramble=False, **dict(head))
    recipe = Recipe(
        TargetConfig(target.source.name),
        DataConfig(chats=99),
        made.config,
        TreeConfig(1, 1, 1),
        LossConfig(**dict(loss)),
        TrainConfig(**{"depth": 4} | train),
    )
    return HeadModule({SOLE_HEAD: made}, {SOLE_HEAD: recipe}, target, FeatureSource(target, made.taps, 1))


def train(module, batches, steps=None, checkpoint=None, **options):
    trainer = L.Trainer(
        accelerator="cpu", max_steps=steps or len(batches), max_epochs=1 + bool(checkpoint), barebones=True, **options
    )
    trainer.fit(module, iter(batches), ckpt_path=checkpoint)
    return trainer
