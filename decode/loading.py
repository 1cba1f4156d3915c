"""Loads a target, and refuses one that our cache and tree mask do not reproduce.

Some families ignore a custom attention function, or mix tokens outside it, without any error.
"""

import logging
from typing import Any

import torch
from torch import Tensor

from decode.solo import Solo
from decode.source import ModelSource
from decode.t5 import T5Target
from decode.target import Target, Unsupported
from decode.tree import Tree
from heads.errors import InputError, first_line, is_installed
from spec_kernels import pack_paths

# Real words: random tokens can drive a trained model to activations at which rounding alone is large.
TEXT = "A small head guesses the next few words, and the large model checks them all in a single pass."
CONTEXT, BRANCH = 6, 3


@torch.no_grad()
def load_target(source: ModelSource) -> Target:
    for device in source.devices:
        _check_kernels(device)
    # Eager attention is the reference: SDPA leaves out the soft cap.
    model = source.load_model(attn_implementation="eager")
    text = source.tokenizer.encode(TEXT)
    ids = torch.tensor(text[: CONTEXT + 1 + 2 * BRANCH], device=source.device)
    prompt = text[-CONTEXT:] if source.has_encoder else []
    try:
        if getattr(model, "_is_stateful", False):
            raise Unsupported("it has a recurrent state, which cannot be rewound")
        with source.must_fit():
            expected = _own_logits(model, prompt, ids)
            target = (T5Target if source.has_encoder else Target)(source, model)
            target.speed_up()
            _compare(
                _branch_logits(target, prompt, ids), expected, quantised=bool(source.quantization or source.weights)
            )
    except InputError:
        raise
    except Exception as error:  # a family that does not fit can fail anywhere in its own code
        advice = "a model whose layers all use transformers' attention interface, such as Llama or Qwen3"
        raise InputError(
            f"{source.name} ({type(model).__name__}) cannot be decoded here: {first_line(error).rstrip('.')}. "
            f"Choose {f'another quantisation, or {advice}' if source.quantization else advice}."
        ) from error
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


def _own_logits(model: Any, prompt: list[int], ids: Tensor) -> Tensor:
    """Of each branch as a text of its own. `prompt` is for the encoder, if there is one."""
    trunk, *branches = ids.split([CONTEXT + 1, BRANCH, BRANCH])
    paths = torch.stack([torch.cat([trunk, branch]) for branch in branches])
    inputs = {"input_ids": ids.new_tensor([prompt] * 2), "decoder_input_ids": paths} if prompt else {"input_ids": paths}
    return model(**inputs, use_cache=False).logits[:, -BRANCH:].flatten(0, 1)


def _branch_logits(target: Target, prompt: list[int], ids: Tensor) -> Tensor:
    """Caches the context, then scores two branches under one root in a single pass."""
    solo = Solo(target, prompt + ids[:CONTEXT].tolist(), encoded=len(prompt), room=1 + 2 * BRANCH)
    parents, depths = ids.new_tensor([[0, 0, 1, 2, 0, 4, 5]]), ids.new_tensor([[0, 1, 2, 3, 1, 2, 3]])
    tree = Tree(ids[None, CONTEXT:], parents, depths, torch.zeros_like(depths).float(), BRANCH)
    return solo.score(tree)[0, 1:]


def _compare(found: Tensor, expected: Tensor, quantised: bool) -> None:
    # Half precision alone moves the logits of a deep model by a few hundredths of their spread.
    # So does a backend that rounds activations, in any dtype.
    tolerance = 0.15 if quantised or found.element_size() == 2 else 1e-3
    error = ((found.float() - expected.float()).std(dim=1) / expected.float().std(dim=1)).mean().item()
    if not error <= tolerance:
        raise Unsupported(f"its logits in a tree differ from its own by {error:.1%} of their spread")
