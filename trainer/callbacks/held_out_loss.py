"""Computes a head's training loss on the held-out replies, from the hidden states that validation has recorded."""

import torch

from decode.eval.replay import Replay
from heads import Head
from trainer.config.schema import Recipe
from trainer.data.sampler import pack, rank_batches
from trainer.data.shards import Sample
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_layers import expert_weights
from trainer.training.loss import HeadLoss, Teacher
from trainer.training.precision import converted_copy, full_dtype, mixes_precision


def held_out_loss(head: Head, recipe: Recipe, replay: Replay) -> float:
    """Returns the mean loss over the replies of `replay`. It changes neither `head` nor the random state."""
    target = replay.target
    dtype = full_dtype(target.dtype)
    # Experts may be too large for the device in full precision.
    in_half = expert_weights(head) if mixes_precision(recipe.target.dtype, target.device) else set()
    on_device = converted_copy(
        head, lambda weight: weight.detach().to(target.device, torch.bfloat16 if weight in in_half else dtype)
    )
    head_loss = HeadLoss(on_device.to(target.device).requires_grad_(), target, recipe)
    samples = []
    recorded = {}
    for request in replay.recorded:
        sample = Sample.with_reply(request.tokens, request.prompt_length)
        samples.append(sample)
        recorded[sample.key] = replay.hidden_states[request]
    batches = pack(range(len(samples)), [len(sample.tokens) for sample in samples], recipe.train.batch_tokens)

    total = 0.0
    for batch in rank_batches([batches], 0, samples, [recipe.train.anchor_stride], Ranks(), len(batches)):
        with torch.no_grad():
            teacher = Teacher.from_host(target, batch, [recorded[key] for key in batch.keys], replay.taps)
            total += head_loss(teacher).item()
    return total
