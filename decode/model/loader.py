"""Loads a target, and refuses one that our cache and tree mask do not reproduce.

Some families ignore a custom attention function, or mix tokens outside it, without any error.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from decode.core.tree import Tree
from decode.model.checkpoint import ModelCheckpoint
from decode.model.hf_attention import Unsupported
from decode.model.single_sequence import SingleSequenceRunner
from decode.model.supported import ADVICE, refusal
from decode.model.t5 import T5Target, decoder_start_token
from decode.model.target import Target
from spec_common.errors import InputError, first_line, is_installed
from spec_kernels import pack_paths

# Real words: random tokens can drive a trained model to activations at which rounding alone is large.
TEXT = "A small head guesses the next few words, and the large model checks them all in a single pass."
CONTEXT, BRANCH = 6, 3
# The text is cut into the context with the root, two branches, and the tokens of the second step.
PARTS = [CONTEXT + 1, BRANCH, BRANCH, BRANCH]


@torch.no_grad()
def load_target(source: ModelCheckpoint) -> Target:
    for device in source.devices:
        _check_kernels(device)
    # Eager attention is the reference: SDPA leaves out the soft cap.
    model = source.load_model(attn_implementation="eager")
    text = source.tokenizer.encode(TEXT)
    ids = torch.tensor(text[: sum(PARTS)], device=source.device)
    prompt = text[-CONTEXT:] if source.has_encoder else []
    try:
        with source.must_fit():
            expected_tree, expected_next = _own_logits(model, prompt, ids)
            target = (T5Target if source.has_encoder else Target)(source, model)
            if not source.has_encoder:
                _check_output_layer(target)
            target.pack_and_fuse()
            found_tree, found_next = _our_logits(target, prompt, ids)
            tolerance = _tolerance(target)
            _require_close(_errors(found_tree, expected_tree).mean(), tolerance, "in a tree")
            # A wrong commit spoils every later token, while rounding may send a single one to another expert.
            _require_close(_errors(found_next, expected_next).median(), tolerance, "after an accepted path")
    except InputError:
        raise
    except Exception as error:  # a family that does not fit can fail anywhere in its own code
        advice = f"another quantisation, or {ADVICE}" if source.quantization else ADVICE
        raise refusal(source.name, type(model).__name__, error, advice) from error
    if target.dtype != source.dtype:
        logging.getLogger(__name__).warning(
            f"{source.name} runs in {target.dtype}, not in {source.dtype}: its quantisation decides that."
        )
    return target


def _check_kernels(device: torch.device) -> None:
    """First, so that a fault of the machine is not laid to the model."""
    if device.type == "cuda" and not is_installed("triton"):
        logging.getLogger(__name__).warning(
            "Triton is not installed, so plain torch stands in for our GPU kernels, far more slowly. "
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


def _check_output_layer(target: Target) -> None:
    """Refuses a model that scales, caps or cuts its logits in a way that `Target.logits` does not.

    The same states go both ways, so this check is strict in any dtype. The large ones show a soft cap.
    """
    states = torch.randn(1, 2, target.lm_head.in_features, generator=torch.Generator().manual_seed(0))
    states[0, 1] *= 64
    ours, own = target.logits_both_ways(states.to(target.device, target.dtype))
    if ours.shape == own.shape:
        errors = (ours.float() - own.float()).norm(dim=2) / own.float().norm(dim=2)
        if not (errors > 0.02).any():
            return
    raise Unsupported("it transforms its logits around lm_head in a way that we do not implement")


def _own_logits(model: Any, prompt: list[int], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the logits on both branches, each read as a text of its own, and those on what follows the second.

    `prompt` is for the encoder, if there is one.
    """
    trunk, *branches, following = ids.split(PARTS)
    if prompt:
        trunk = torch.cat([ids.new_tensor([decoder_start_token(model)]), trunk])
    paths = torch.stack([torch.cat([trunk, branch, following]) for branch in branches])
    inputs = {"input_ids": ids.new_tensor([prompt] * 2), "decoder_input_ids": paths} if prompt else {"input_ids": paths}
    logits = model(**inputs, use_cache=False).logits
    return logits[:, len(trunk) : -BRANCH].flatten(0, 1), logits[1, -BRANCH:]


def _our_logits(target: Target, prompt: list[int], ids: Tensor) -> tuple[Tensor, Tensor]:
    """Caches the context, scores two branches under one root, commits the second, and takes another step."""
    solo = SingleSequenceRunner(target, prompt, ids[:CONTEXT].tolist(), room=1 + 2 * BRANCH)
    parents, depths = ids.new_tensor([[0, 0, 1, 2, 0, 4, 5]]), ids.new_tensor([[0, 1, 2, 3, 1, 2, 3]])
    tree = Tree(ids[None, CONTEXT:-BRANCH], parents, depths, torch.zeros_like(depths).float(), BRANCH)
    in_tree = solo.score(tree)[0, 1:]
    solo.commit([0, 4, 5, 6])
    return in_tree, target.logits(solo.extend(ids[None, -BRANCH:]))[0]


def _tolerance(target: Target) -> float:
    # Half precision alone moves the logits of a deep model by a few hundredths of their spread.
    # So does a backend that rounds activations, in any dtype.
    source = target.source
    is_half = 2 in (source.dtype.itemsize, target.dtype.itemsize)
    return 0.15 if is_half or source.quantization or source.weights else 1e-3


def _errors(found: Tensor, expected: Tensor) -> Tensor:
    """Returns each token's error as a share of the spread of its logits."""
    return (found.float() - expected.float()).std(dim=1) / expected.float().std(dim=1)


def _require_close(error: Tensor, tolerance: float, where: str) -> None:
    if not error.item() <= tolerance:
        raise Unsupported(f"its logits {where} differ from its own by {error.item():.1%} of their spread")
