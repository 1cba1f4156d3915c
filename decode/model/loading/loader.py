"""Loads a target, and refuses one whose own logits our KV cache and tree attention do not reproduce.

Some families ignore a custom attention function, or mix tokens outside it, without any error.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from decode.core.tree import Tree
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers.hf_attention import Unsupported, attend_to_nothing
from decode.model.loading.merged_loading import can_load_merged, load_merged
from decode.model.loading.packed_loading import can_load_packed, load_packed
from decode.model.quantization.kernel_choice import fewest_activation_bits
from decode.model.sharding.plan import ShardPlan
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.supported import ADVICE, refusal
from decode.model.t5 import T5Target, decoder_start_token
from decode.model.target import Target
from decode.model.weight_loading import with_kernel_advice
from spec_common.errors import InputError, first_line, is_installed, require
from spec_kernels import pack_paths

# The check uses real words, because random tokens can drive a trained model to activations with large rounding errors.
TEXT = "A small head guesses the next few words, and the large model checks them all in a single pass."
CONTEXT_LEN = 6
BRANCH_LEN = 3
# The text is cut into the context with the root, two branches, and the tokens of the second step.
PART_LENS = [CONTEXT_LEN + 1, BRANCH_LEN, BRANCH_LEN, BRANCH_LEN]

# These are shares of the logits' standard deviation. Half precision alone moves the logits of a deep model by a few
# hundredths, and so does a backend that rounds activations, in any dtype.
FULL_PRECISION_TOLERANCE = 1e-3
LOW_PRECISION_TOLERANCE = 0.15
# By the bits of a kernel's activations. Two correct passes of SmolLM2-135M differ by 0.08 in FP8, and 0.25 in NVFP4.
ROUNDED_ACTIVATION_TOLERANCES = {8: 0.25, 4: 0.5}
DRAFT_TOLERANCE = 0.5  # A draft model is rounded to int8 unasked, so only a wrong architecture may be refused.
RANKS_TOLERANCE = 0.02  # Ranks on the same hardware agree to the bit, and others up to the rounding of one product.
OUTPUT_LAYER_TOLERANCE = 0.02  # as a share of the logits' norm
SOFT_CAP_PROBE_SCALE = 64  # States that are this much larger than usual give logits that reveal a soft cap.
MAX_QUIET_WHOLE_SHARE = 0.25  # Norms, routers and latent projections are never split, and take less than this.


@torch.no_grad()
def load_target(source: ModelCheckpoint, tolerance: float | None = None) -> Target:
    """Loads the weights, packs and fuses the layers, and checks the result against the model's own forward pass."""
    for device in source.devices:
        _check_kernels(device)
    if source.shard and source.shard.rank == 0:
        _warn_of_whole_blocks(source.name, source.shard.plan)
    # Eager attention is the reference, because SDPA leaves out the soft cap.
    model = _load_model(source, attn_implementation="eager")
    try:
        with source.explaining_out_of_memory():
            target = _build_checked_target(source, model, tolerance)
    except InputError:
        raise
    except Exception as error:  # An unsupported family can fail anywhere in its own code.
        advice = ADVICE
        if source.quantization:
            advice = with_kernel_advice(f"another quantisation, or {ADVICE}", source.quantization)
        raise refusal(source.name, type(model).__name__, error, advice) from error
    if target.dtype != source.dtype:
        logging.getLogger(__name__).warning(
            f"{source.name} runs in {target.dtype}, not in {source.dtype}: its quantisation decides that."
        )
    return target


def _warn_of_whole_blocks(name: str, plan: ShardPlan) -> None:
    if plan.reasons or plan.whole_share > MAX_QUIET_WHOLE_SHARE:
        reasons = plan.explain_whole_blocks() or "transformers' plan for its family does not split them"
        logging.getLogger(__name__).warning(
            f"Every rank holds and computes {plan.whole_share:.0%} of the weights in the layers of {name}: {reasons}."
        )


def _load_model(source: ModelCheckpoint, **options: Any) -> Any:
    if source.schemes:
        return source.load_model(keep_quantized=True, **options)
    if can_load_packed(source):
        return load_packed(source, **options)
    if can_load_merged(source):
        return load_merged(source, **options)
    return source.load_model(**options)


def _build_checked_target(source: ModelCheckpoint, model: Any, tolerance: float | None) -> Target:
    text = source.tokenizer.encode(TEXT)
    ids = torch.tensor(text[: sum(PART_LENS)], device=source.device)
    prompt = text[-CONTEXT_LEN:] if source.has_encoder else []
    expected_tree, expected_next = _reference_logits(model, prompt, ids)

    target_class = T5Target if source.has_encoder else Target
    target = target_class(source, model)
    _require_finite(target, expected_tree)
    if not source.has_encoder:
        _check_positions(target)
        _check_output_layer(target)
    target.pack_and_fuse()

    found_tree, found_next = _our_logits(target, prompt, ids)
    tolerance = tolerance or _default_tolerance(target)
    _require_same_on_all_ranks(source, found_tree)
    _require_close(_errors(found_tree, expected_tree).mean(), tolerance, "in a tree")
    # This takes the median: a wrong commit spoils every later token, while rounding may route one to another expert.
    _require_close(_errors(found_next, expected_next).median(), tolerance, "after an accepted path")
    return target


def _require_finite(target: Target, reference_logits: Tensor) -> None:
    """Refuses a model whose own forward pass gives NaN or infinity, which is no fault of its architecture."""
    if not reference_logits.isfinite().all():
        raise InputError(
            f"The logits of {target.source.name} are not finite (NaN or infinity), even with transformers' own "
            f"forward pass. {target.non_finite_advice}"
        )


def _require_same_on_all_ranks(source: ModelCheckpoint, logits: Tensor) -> None:
    """Refuses ranks that hold parts of different models, as machines may whose files differ under one name."""
    shard = source.shard
    if shard is None:
        return
    mean = shard.all_reduce(logits.float() / shard.size)
    error = shard.all_reduce(_errors(logits, mean).mean(dim=0, keepdim=True)) / shard.size
    require(
        not error.item() > RANKS_TOLERANCE,
        f"The tensor-parallel ranks get different logits from {source.name}. "
        "Check that every machine has the same files under that name.",
    )


def _check_kernels(device: torch.device) -> None:
    """Runs one kernel before the model is loaded, so that a fault of the machine is not blamed on the model."""
    if device.type == "cuda" and not is_installed("triton"):
        logging.getLogger(__name__).warning(
            "Triton is not installed, so the GPU kernels fall back to plain torch, which is much slower. "
            "Run `pip install triton`."
        )
        return
    one = torch.ones((1, 2), dtype=torch.int64, device=device)
    try:
        pack_paths(one, one[:, 0])
    except Exception as error:  # Triton passes on the errors of the compiler and the driver
        raise InputError(
            f"Triton cannot run kernels on {device}: {first_line(error).rstrip('.')}. "
            "It needs an NVIDIA driver, a C compiler and Python's headers (python3-dev)."
        ) from error


def _check_positions(target: Target) -> None:
    """Refuses a model that embeds a token's row in the pass, as BART's decoder does. Half precision could hide that."""
    twice = torch.ones((1, 2), dtype=torch.int64, device=target.device)
    first, second = target.forward(twice, twice, attend_to_nothing, [0], to_the_end=False)[0].float().unbind(-2)
    if (first - second).norm() > FULL_PRECISION_TOLERANCE * first.norm():
        raise Unsupported("it ignores `position_ids`, and a tree needs them")


def _check_output_layer(target: Target) -> None:
    """Refuses a model that scales, caps or cuts its logits in a way that `Target.logits` does not.

    Both sides get the same hidden states, so this check is strict in any dtype.
    """
    states = torch.randn(1, 2, target.lm_head.in_features, generator=torch.Generator().manual_seed(0))
    states[0, 1] *= SOFT_CAP_PROBE_SCALE
    ours, own = target.logits_both_ways(states.to(target.device, target.dtype))
    if ours.shape == own.shape:
        errors = (ours.float() - own.float()).norm(dim=2) / own.float().norm(dim=2)
        if not (errors > OUTPUT_LAYER_TOLERANCE).any():
            return
    raise Unsupported("it transforms its logits around lm_head in a way that we do not implement")


def _reference_logits(model: Any, prompt: list[int], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the model's own logits on both branches, each run as a separate text, and on what follows the second.

    `prompt` is for the encoder, if there is one.
    """
    trunk, *branches, following = ids.split(PART_LENS)
    if prompt:
        trunk = torch.cat([ids.new_tensor([decoder_start_token(model)]), trunk])
    paths = torch.stack([torch.cat([trunk, branch, following]) for branch in branches])
    inputs = {"input_ids": paths}
    if prompt:
        inputs = {"input_ids": ids.new_tensor([prompt] * 2), "decoder_input_ids": paths}
    logits = model(**inputs, use_cache=False).logits
    return logits[:, len(trunk) : -BRANCH_LEN].flatten(0, 1), logits[1, -BRANCH_LEN:]


def _our_logits(target: Target, prompt: list[int], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Caches the context, scores two branches under one root, commits the second, and takes another step."""
    runner = SingleSequenceRunner(target, prompt, ids[:CONTEXT_LEN].tolist(), room=1 + 2 * BRANCH_LEN)
    parents = ids.new_tensor([[0, 0, 1, 2, 0, 4, 5]])
    depths = ids.new_tensor([[0, 1, 2, 3, 1, 2, 3]])
    tree = Tree(ids[None, CONTEXT_LEN:-BRANCH_LEN], parents, depths, torch.zeros_like(depths).float(), BRANCH_LEN)
    in_tree = runner.score(tree)[0, 1:]
    runner.commit([0, 4, 5, 6])
    return in_tree, target.logits(runner.extend(ids[None, -BRANCH_LEN:]))[0]


def _default_tolerance(target: Target) -> float:
    source = target.source
    bits = fewest_activation_bits(target.model)
    if bits in ROUNDED_ACTIVATION_TOLERANCES:
        return ROUNDED_ACTIVATION_TOLERANCES[bits]
    is_half = 2 in (source.dtype.itemsize, target.dtype.itemsize)
    is_rounded = is_half or source.quantization or source.weights
    return LOW_PRECISION_TOLERANCE if is_rounded else FULL_PRECISION_TOLERANCE


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns each token's error as a share of the standard deviation of its logits."""
    return (found.float() - expected.float()).std(dim=1) / expected.float().std(dim=1)


def _require_close(error: Tensor, tolerance: float, where: str) -> None:
    if not error.item() <= tolerance:
        raise Unsupported(f"its logits {where} differ from transformers' by {error.item():.1%} of their spread")
