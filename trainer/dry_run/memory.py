"""A rank's peak memory, part by part, from a rehearsal of one process."""

from dataclasses import dataclass

import psutil

from decode.model.device_map import layer_devices
from trainer.config.schema import Recipe
from trainer.distributed.zero_config import zero_config
from trainer.dry_run.fake_step import MemoryEstimate, size_of

GIB = 2**30


@dataclass
class Memory:
    parts: dict[str, float]  # in bytes, on the device that holds the head
    further_gpu: float = 0  # on the fullest of the others that the target is spread over

    @property
    def peak(self) -> float:
        return max(sum(self.parts.values()), self.further_gpu)


def on_gpu(recipe: Recipe, rehearsal: MemoryEstimate, ranks: int) -> Memory:
    target = rehearsal.module.target
    ends = size_of({*target.embed.parameters(), *target.lm_head.parameters()})
    layer = (size_of(target.model) - ends) / target.num_layers
    if quantization := target.source.quantization:
        bits = quantization.get("bits") or (4 if quantization.get("load_in_4bit") else 8)
        layer *= bits / (8 * target.dtype.itemsize)
    places = layer_devices(target.num_layers, recipe.target.gpus)
    home, *further = (layer * places.count(gpu) for gpu in range(recipe.target.gpus))
    return Memory(
        {"target": ends + home, **_training(recipe, rehearsal, ranks, offloads=True)}, max(further, default=0)
    )


def on_cpu(recipe: Recipe, rehearsal: MemoryEstimate, ranks: int) -> Memory:
    """The whole process, whose peak may come while the target writes."""
    target, data = rehearsal.module.target, recipe.data
    # Beside its weights the target has a copy that is packed for decoding, most often in half the bytes.
    parts = {"Python and libraries": psutil.Process().memory_info().rss, "target": 1.5 * size_of(target.model)}
    training = _training(recipe, rehearsal, ranks, offloads=False)
    texts = min(data.batch_size, (data.chats or data.batch_size * ranks) // ranks)
    tokens = texts * sample_tokens(recipe) * (data.replies == "target" and not data.server)
    writing = tokens * target.kv_shape.elements_per_token * target.dtype.itemsize
    return Memory(parts | (training if sum(training.values()) > writing else {"keys and values, in writing": writing}))


def sample_tokens(recipe: Recipe) -> int:
    """Returns about the most tokens that a sample has. A dry run does not measure the data's."""
    data = recipe.data
    return data.max_length if data.sources else min(data.max_length, data.max_prompt_tokens + data.max_reply_tokens)


def _training(recipe: Recipe, rehearsal: MemoryEstimate, ranks: int, offloads: bool) -> dict[str, float]:
    heads = [size_of(head) for head in rehearsal.module.heads.values()]
    weights: float = sum(heads)
    gradients: float = weights * (recipe.train.accumulate > 1)  # those of the batch in hand are part of the step
    state: float = rehearsal.moments
    if config := zero_config(recipe, ranks):
        zero, piece = config["zero_optimization"], weights / ranks
        gradients = piece + weights * (zero["stage"] == 1) + 2 * min(4 * zero["reduce_bucket_size"], weights)
        state = piece + state / ranks  # DeepSpeed steps a copy of its piece of the weights
        if zero["stage"] == 3:
            weights = piece + max(heads)  # a head is gathered whole for its pass
        if offloads and zero.get("offload_optimizer", {}).get("device") == "cpu":
            state = 0
    return {"heads": weights, "gradients": gradients, "optimizer": state, "the worst batch": rehearsal.step}
