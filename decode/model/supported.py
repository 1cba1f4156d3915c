"""Refuses the models that we cannot decode, from their config and their modules, before any weights are fetched."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from decode.model.device_map import find_decoder
from decode.model.layers.hf_attention import ATTENTION, Probe, Unsupported, attending_with
from decode.model.layers.recurrent_layers import RecurrentLayers, hybrid_layer_types
from spec_common.errors import InputError, first_line

ADVICE = "a model whose layers all use plain causal attention, such as Llama or Qwen3"
LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# The taps, the context limit and a head each take one value of these for all layers.
UNIFORM_SETTINGS = ("hidden_size", "max_position_embeddings", "rope_parameters")


def refusal(name: str, family: str, error: Exception, advice: str = ADVICE) -> InputError:
    """Builds the error that tells a user why a model is unsupported, and what to choose in its place."""
    return InputError(f"{name} ({family}) cannot be decoded here: {first_line(error).rstrip('.')}. Choose {advice}.")


@contextmanager
def refusing(name: str, family: str) -> Iterator[None]:
    """Turns `Unsupported` into an error that names the model."""
    try:
        yield
    except Unsupported as error:
        raise refusal(name, family, error) from error


def check_config(config: Any) -> None:
    """Refuses the settings of a text config that we do not implement."""
    if not hasattr(config, "num_hidden_layers"):
        raise Unsupported("it has no single stack of layers")
    if config.is_heterogeneous:
        differing = [name for name in UNIFORM_SETTINGS if name in config.per_layer_attributes]
        if differing:
            raise Unsupported(f"its layers differ in {' and '.join(differing)}, and we need one value for all")
        if any(layer.skip for layer in config.per_layer_config):
            raise Unsupported("its per_layer_config skips parts of layers, which we do not implement")
    if getattr(config, "index_topk", None):
        raise Unsupported("it uses sparse attention (`index_topk`), which we do not implement")
    unknown = sorted(
        set(getattr(config, "layer_types", None) or ()).difference(LAYER_TYPES, hybrid_layer_types(config))
    )
    if unknown:
        raise Unsupported(f"it has layers of the type {' and '.join(unknown)}, which we do not implement")
    if not getattr(config, "is_causal", True):
        raise Unsupported("its attention is not causal (`is_causal` is false)")
    # Gemma's value "vision" leaves text causal.
    if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise Unsupported("its attention is not causal (`use_bidirectional_attention` is set)")


def check_decoder_only(skeleton: Any, num_layers: int) -> None:
    """Runs one token through a model on the meta device, and refuses what it asks of attention that we lack."""
    decoder = find_decoder(skeleton, num_layers)
    if decoder is None:
        raise Unsupported(f"it has no stack of {num_layers} layers")
    body, layers = decoder
    if "input_ids" not in inspect.signature(body.forward).parameters:
        raise Unsupported(f"its layers are in a {type(body).__name__}, which does not read tokens as a decoder does")
    probe = Probe()
    token = torch.zeros((1, 1), dtype=torch.int64, device="meta")
    recurrent = RecurrentLayers(body.config, layers)
    try:
        skeleton.set_attn_implementation(ATTENTION)
        skeleton.set_experts_implementation("batched_mm")  # The others read their routing on the host.
        with torch.no_grad(), attending_with(probe), recurrent.over_texts(token):
            body(input_ids=token, position_ids=token, attention_mask=recurrent.mask(token), use_cache=False)
    except Unsupported:
        raise
    except Exception:
        # Code that reads a value cannot run on the meta device. `Target` probes again once the weights are there.
        return
    probe.check_layers(recurrent.with_attention(layers))


def check_t5(skeleton: Any) -> None:
    """Refuses a relative of T5 whose decoder layers do not share the first one's position bias."""
    tables = [name for name, _ in skeleton.get_decoder().named_modules() if name.endswith("relative_attention_bias")]
    if len(tables) > 1:
        raise Unsupported("each of its layers has its own position bias, which we do not implement")
