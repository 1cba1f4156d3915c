"""Estimates a rank's peak memory, part by part, from a step that was simulated in one process."""

from dataclasses import dataclass

import psutil
import torch

from decode.core.host_memory import host_memory
from decode.kv_cache.layout import elements_per_token
from decode.model.device_map import layer_devices
from decode.model.quantization.memory import bytes_on_gpu
from heads import Head
from trainer.config.schema import Recipe
from trainer.distributed.sharded_layers import expert_weights
from trainer.distributed.zero_config import BUCKET_ELEMENTS, layer_sharding, num_elements, zero_config
from trainer.dry_run.fake_step import MemoryEstimate, size_of

GIB = 2**30
FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
# On a CPU the target also has a copy of its weights that is packed for decoding, most often in half the bytes.
CPU_TARGET_COPIES = 1.5
GENERATION_KV_CACHE = "KV cache, while generating replies"
FINAL_TIMING = "the final timing"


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


def on_gpu(recipe: Recipe, estimate: MemoryEstimate, ranks: int, capability: tuple[int, int]) -> Memory:
    """Returns the peak memory of a rank's GPUs. Their compute capability decides which weights stay quantised."""
    target = estimate.module.target
    source = target.source
    embedding_bytes = size_of({*target.embed.parameters(), *target.lm_head.parameters()})
    model_bytes = size_of(target.model)
    if source.schemes and not source.adapter and target.dtype.itemsize == BFLOAT16_BYTES:  # Else all is expanded.
        model_bytes = bytes_on_gpu(target.model, source.schemes, capability, is_shard=source.shard is not None)
    layer_bytes = (model_bytes - embedding_bytes) / target.num_layers
    quantization = source.quantization
    if quantization and not source.schemes:  # transformers reads these, and keeps them as they are.
        bits = quantization.get("bits") or (4 if quantization.get("load_in_4bit") else 8)
        layer_bytes *= bits / (8 * target.dtype.itemsize)
    devices = layer_devices(target.num_layers, recipe.target.gpus)
    primary, *others = (layer_bytes * devices.count(gpu) for gpu in range(recipe.target.gpus))
    state, _ = _state(recipe, estimate, ranks, offloads=True)
    return Memory({"target": embedding_bytes + primary, **state, **_largest_phase(estimate)}, max(others, default=0))


def on_host(recipe: Recipe, estimate: MemoryEstimate, ranks: int, ranks_per_node: int) -> float:
    """Returns the peak bytes that the heads take in the host's memory, on the first node of a run on GPUs."""
    weights = size_of(estimate.module)
    _, offloaded = _state(recipe, estimate, ranks, offloads=True)
    starting = ranks_per_node * weights  # Each rank builds the whole heads before they are sharded.
    checkpointing = ranks_per_node * offloaded + weights + estimate.moments
    return ranks_per_node * _serving_bytes(estimate) + max(starting, checkpointing)


def on_cpu(recipe: Recipe, estimate: MemoryEstimate, ranks: int) -> Memory:
    """Returns the peak memory of the whole process, which comes either in training or while generating replies."""
    target = estimate.module.target
    data = recipe.data
    parts = {
        "Python and libraries": psutil.Process().memory_info().rss,
        "target": CPU_TARGET_COPIES * size_of(target.model),
    }
    state, _ = _state(recipe, estimate, ranks, offloads=False)
    training = state | _largest_phase(estimate)
    if estimate.sharded:  # Rank 0 holds a whole checkpoint while it writes one.
        checkpoint = size_of(estimate.module) + estimate.moments
        training = max(training, state | {"a checkpoint": checkpoint}, key=lambda sizes: sum(sizes.values()))
    kv_bytes = 0
    if generates_replies(recipe):
        groups = ranks // recipe.target.tensor_parallel
        batch_size = min(data.batch_size, (data.chats or data.batch_size * groups) // groups)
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
    """Returns roughly the maximum length of a sample, going by the recipe and not by the data."""
    data = recipe.data
    return data.max_length if data.sources else min(data.max_length, data.max_prompt_tokens + data.max_reply_tokens)


def _state(recipe: Recipe, estimate: MemoryEstimate, ranks: int, offloads: bool) -> tuple[dict[str, float], float]:
    """Returns the bytes that a rank keeps between batches: on its device by part, and offloaded to the host."""
    weights: float = size_of(estimate.module)
    config = zero_config(recipe, ranks)
    if config is None:
        # The gradients of the current batch are part of `estimate.step`, so only accumulated ones count here.
        accumulated = weights if recipe.train.accumulate > 1 else 0
        return {"heads": weights, "gradients": accumulated, "optimizer": estimate.moments}, 0

    zero = config["zero_optimization"]
    sharded = estimate.sharded
    moments = estimate.moments
    if sharded:
        weights = sum(sharded.other_weights)
        moments = sharded.other_moments
    shard = weights / ranks
    unsharded_gradients = weights if zero["stage"] == 1 else 0
    bucket = min(FLOAT32_BYTES * num_elements(zero, "reduce_bucket_size", BUCKET_ELEMENTS), weights)
    state = {
        # Under stage 3, DeepSpeed gathers all that it holds of a head for that head's pass.
        "heads": shard + max(sharded.other_weights) if sharded else weights,
        "gradients": shard + unsharded_gradients + 2 * bucket,  # DeepSpeed keeps two buckets
        "optimizer": shard + moments / ranks,  # DeepSpeed steps a copy of its shard of the weights
    }
    offloaded: float = 0
    if offloads and zero.get("offload_optimizer", {}).get("device") == "cpu":
        offloaded = state["optimizer"]
        state["optimizer"] = 0
    sharding = layer_sharding(config)
    if sharded and sharding:
        large_layers = {"heads": sharded.weights, "gradients": sharded.weights, "optimizer": sharded.moments}
        if offloads and sharding.offloads:
            offloaded += sum(large_layers.values())
        else:
            state = {part: size + large_layers[part] for part, size in state.items()}
    return state, offloaded


def _largest_phase(estimate: MemoryEstimate) -> dict[str, float]:
    """Returns whichever needs the most beside the target and the training state, since they never overlap."""
    heads = list(estimate.module.heads.values())
    timed = [*heads, estimate.shipped_mtp] if estimate.shipped_mtp else heads
    # A head is timed in up to two ways, which share only its experts.
    phases = {"the largest batch": estimate.step, FINAL_TIMING: sum(map(_with_half_experts, timed))}
    if estimate.sharded:  # Otherwise a batch needs more, as it makes a whole head's gradient.
        phases["validation, with a whole head"] = max(map(_with_half_experts, heads)) + estimate.sharded.forward
    largest = max(phases, key=phases.__getitem__)
    return {largest: phases[largest]}


def _with_half_experts(head: Head) -> float:
    """Returns the bytes of a head whose experts are in bfloat16, and whose other weights take twice that."""
    experts = expert_weights(head)
    return sum(
        weight.numel() * (BFLOAT16_BYTES if weight in experts else FLOAT32_BYTES) for weight in head.parameters()
    )


def _serving_bytes(estimate: MemoryEstimate) -> float:
    """Returns the bytes of the bfloat16 copies that validation keeps on the host: the latest, and the starting head."""
    return 2 * BFLOAT16_BYTES * sum(weight.numel() for weight in estimate.module.parameters())
