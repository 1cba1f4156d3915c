"""Estimates how long each phase of a run takes, from its FLOPs and the device's peak rate.

The CPU's shares of that rate were measured with SmolLM2-135M. The GPU's are assumptions.
"""

import math
from dataclasses import dataclass

import torch

from trainer.config.schema import Recipe
from trainer.training.flops import Flops, peak_flops
from trainer.training.precision import mixes_precision

GENERATION_SHARE = 0.55  # of the time of a run that is sized by `minutes`, once the target has loaded
TRAINING_USE = 0.4  # of the peak rate, in the head's precision
CPU_GENERATION_USE = 0.6  # of the peak rate in float32
ROUNDED_SPEEDUP = 2.0  # of generating with data.precision `fastest` on a CPU
# A GPU's decode step of B requests reaches GPU_GENERATION_USE * B / (B + GPU_RIDGE_BATCH) of the peak rate.
GPU_GENERATION_USE = 0.3
GPU_RIDGE_BATCH = 150
TENSOR_PARALLEL_EFFICIENCY = 0.85  # Each doubling of target.tensor_parallel leaves this share of a GPU's rate.
TYPICAL_SHARE_OF_LIMIT = 0.7  # Where nothing else is known, a generated text is taken to be this share of its limit.
TYPICAL_INVENTED_PROMPT_TOKENS = 80


@dataclass(frozen=True)
class Rates:
    """Holds the FLOP/s that all ranks together are expected to reach."""

    generation: float
    training: float
    caches_while_generating: bool = True  # whether generating a reply fills the hidden-state cache, as on a CPU

    @classmethod
    def measure(cls, recipe: Recipe, device: torch.device, ranks: int) -> "Rates":
        training_dtype = torch.bfloat16 if mixes_precision(recipe.target.dtype, device) else torch.float32
        if device.type != "cpu":
            return cls.of_gpus(recipe, peak_flops(device, training_dtype), ranks)
        is_rounded = recipe.data.precision == "fastest" and recipe.target.dtype in ("auto", "float32")
        speedup = ROUNDED_SPEEDUP if is_rounded else 1
        generation = CPU_GENERATION_USE * speedup * peak_flops(device, torch.float32)
        return cls(generation, TRAINING_USE * peak_flops(device, training_dtype))

    @classmethod
    def of_gpus(cls, recipe: Recipe, peak: float, ranks: int) -> "Rates":
        batch_size = recipe.data.batch_size
        generation = GPU_GENERATION_USE * batch_size / (batch_size + GPU_RIDGE_BATCH)
        total = ranks * peak * TENSOR_PARALLEL_EFFICIENCY ** math.log2(recipe.target.tensor_parallel)
        return cls(total * generation, total * TRAINING_USE, caches_while_generating=False)


@dataclass(frozen=True)
class Workload:
    """Holds the number of a run's samples, and their mean lengths in tokens."""

    samples: int
    prompt_tokens: int
    reply_tokens: int

    @classmethod
    def assumed(cls, recipe: Recipe, chats: int) -> "Workload":
        """Guesses the lengths from the recipe's limits."""
        data = recipe.data
        reply = round(TYPICAL_SHARE_OF_LIMIT * min(data.max_reply_tokens, data.max_length))
        invented = min(TYPICAL_INVENTED_PROMPT_TOKENS, data.max_prompt_tokens)
        return cls(chats, (data.max_length - reply) // 2 if data.sources else invented, reply)


@dataclass(frozen=True)
class Forecast:
    """Holds the seconds of each phase."""

    prompts: float
    replies: float
    training: float

    @classmethod
    def of(cls, recipe: Recipe, workload: Workload, flops: Flops, rates: Rates) -> "Forecast":
        data = recipe.data
        length = workload.prompt_tokens + workload.reply_tokens
        target_pass = workload.samples * flops.of_target([length])
        generates = data.replies == "target" and not data.server
        invents = not data.sources and not data.server
        epochs = recipe.train.epochs or 1
        starts_cached = generates and rates.caches_while_generating
        passes_in_training = int(not starts_cached) if recipe.train.feature_cache_gib else epochs
        head_epoch = workload.samples * flops.of_heads([length], workload.reply_tokens)
        return cls(
            prompts=invents * workload.samples * flops.of_target([workload.prompt_tokens]) / rates.generation,
            replies=generates * target_pass / rates.generation,
            training=(passes_in_training * target_pass + epochs * head_epoch) / rates.training,
        )
