"""Estimates a rank's peak memory, part by part, from a step that was simulated in one process."""

from dataclasses import dataclass

import psutil
import torch

from decode.core.host_memory import host_memory
from decode.kv_cache.layout import elements_per_token
from decode.model.device_map import layer_devices
from trainer.config.schema import Recipe
from trainer.distributed.zero_config import zero_config
from trainer.dry_run.fake_step import MemoryEstimate, size_of

GIB = 2**30
FLOAT32_BYTES = 4
# On a CPU the target also has a copy of its weights that is packed for decoding, most often in half the bytes.
CPU_TARGET_COPIES = 1.5
GENERATION_KV_CACHE = "KV cache, while generating replies"


@dataclass
class Memory:
    """Holds a rank's peak memory by part."""

    parts: dict[str, float]  # in bytes, on the device that holds the head
    other_gpu: float = 0  # on the fullest of the other GPUs that the target is spread over

    @property
    def peak(self) -> float:
        return max(sum(self.parts.values()), self.other_gpu)


def cpu_capacity(ranks: int) -> tuple[float, str | None]:
    """Returns the bytes that each rank may use on this machine, and the name of the limit if it is not the RAM."""
    ram_share = psutil.virtual_memory().total / ranks
    memory = host_memory()
    if memory.limited_by is None:
        return ram_share, None
    # The estimate includes what this process holds already, so that counts as capacity too.
    allowed: float = memory.free_bytes + psutil.Process().memory_info().rss
    if "ulimit" not in memory.limited_by:  # a ulimit applies to each process, but the ranks share a container
        allowed /= ranks
    if allowed < ram_share:
        return allowed, memory.limited_by
    return ram_share, None


def on_gpu(recipe: Recipe, estimate: MemoryEstimate, ranks: int) -> Memory:
    """Returns the peak memory of a rank's GPUs."""
    target = estimate.module.target
    embedding_bytes = size_of({*target.embed.parameters(), *target.lm_head.parameters()})
    layer_bytes = (size_of(target.model) - embedding_bytes) / target.num_layers
    quantization = target.source.quantization
    if quantization and quantization.get("quant_method") != "mxfp4":  # That is expanded at load.
        bits = quantization.get("bits") or (4 if quantization.get("load_in_4bit") else 8)
        layer_bytes *= bits / (8 * target.dtype.itemsize)
    devices = layer_devices(target.num_layers, recipe.target.gpus)
    primary, *others = (layer_bytes * devices.count(gpu) for gpu in range(recipe.target.gpus))
    parts = {"target": embedding_bytes + primary, **_training(recipe, estimate, ranks, offloads=True)}
    return Memory(parts, max(others, default=0))


def on_cpu(recipe: Recipe, estimate: MemoryEstimate, ranks: int) -> Memory:
    """Returns the peak memory of the whole process, which comes either in training or while generating replies."""
    target = estimate.module.target
    data = recipe.data
    parts = {
        "Python and libraries": psutil.Process().memory_info().rss,
        "target": CPU_TARGET_COPIES * size_of(target.model),
    }
    training = _training(recipe, estimate, ranks, offloads=False)
    kv_bytes = 0
    if generates_replies(recipe):
        batch_size = min(data.batch_size, (data.chats or data.batch_size * ranks) // ranks)
        kv_bytes = batch_size * sample_tokens(recipe) * elements_per_token(target.kv_layers) * target.dtype.itemsize
        if data.precision == "fastest" and target.dtype == torch.float32:
            kv_bytes //= 2
            parts["int8 copy of the target"] = size_of(target.model) / FLOAT32_BYTES
        if target.recurrent.layout:
            kv_bytes += batch_size * target.recurrent.layout.bytes_per_slot
    if sum(training.values()) > kv_bytes:
        return Memory(parts | training)
    return Memory(parts | {GENERATION_KV_CACHE: kv_bytes})


def generates_replies(recipe: Recipe) -> bool:
    """Tells whether the run's own copy of the target generates the replies."""
    return recipe.data.replies == "target" and not recipe.data.server


def sample_tokens(recipe: Recipe) -> int:
    """Returns roughly the maximum length of a sample. A dry run does not measure the data's own lengths."""
    data = recipe.data
    return data.max_length if data.sources else min(data.max_length, data.max_prompt_tokens + data.max_reply_tokens)


def _training(recipe: Recipe, estimate: MemoryEstimate, ranks: int, offloads: bool) -> dict[str, float]:
    heads = [size_of(head) for head in estimate.module.heads.values()]
    weights: float = sum(heads)
    # The gradients of the current batch are part of `estimate.step`, so only accumulated ones count here.
    gradients: float = weights if recipe.train.accumulate > 1 else 0
    state: float = estimate.moments
    config = zero_config(recipe, ranks)
    if config:
        zero = config["zero_optimization"]
        shard = weights / ranks
        unsharded_gradients = weights if zero["stage"] == 1 else 0
        bucket = min(FLOAT32_BYTES * zero["reduce_bucket_size"], weights)
        gradients = shard + unsharded_gradients + 2 * bucket  # DeepSpeed keeps two buckets
        state = shard + state / ranks  # DeepSpeed steps a copy of its shard of the weights
        if zero["stage"] == 3:
            weights = shard + max(heads)  # a head is gathered whole for its pass
        if offloads and zero.get("offload_optimizer", {}).get("device") == "cpu":
            state = 0
    return {"heads": weights, "gradients": gradients, "optimizer": state, "the largest batch": estimate.step}
