"""Implements a draft model: a small pretrained language model that is distilled on the target.

It runs as a head that reads no hidden states, so it shares the heads' training, trees and kernels. Like any head, it
begins at a text's second token.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig

from heads.base import HeadConfig, HiddenStatesFn, SequentialHead, StepParts
from heads.embeddings import resized
from heads.layers import DecoderLayer, Norm, kv_shape
from heads.spec import STATIC_ROPES, Attend, HiddenStates, TargetSpec
from spec_common.errors import InputError, first_line, require
from spec_common.typed_config import PathText, Positive, config

# These families have Llama's layer, with the options that `DecoderLayer` takes for each.
FAMILIES: dict[str, dict[str, bool]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True},
}


@config
class DraftModelConfig(HeadConfig):
    """Configures a draft model, which starts from a small pretrained model and is distilled on the target.

    Args:
        model: A Llama, Mistral or Qwen model with the target's tokenizer, as a Hub name or a folder.
        layers: How many of its layers to keep, evenly spaced from the first to the last. The default is all.
        architecture: Leave this null. It is filled in with that model's config, and saved with the head.
    """

    kind: str = "draft_model"
    model: PathText = ""
    layers: Positive[int] | None = None
    architecture: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        require(self.model, "head.model is not set. Name a small model that has the target's tokenizer.")

    @property
    def needs_unrolling(self) -> bool:
        return False


class DraftModel(SequentialHead):
    """Runs the pretrained model's layers on its own embeddings, which stay frozen."""

    embed_tokens: Tensor
    untied_output: Tensor | None  # the whole pretrained output matrix, unless that is `embed_tokens`

    def __init__(self, config: DraftModelConfig, target: TargetSpec) -> None:
        architecture = config.architecture or _read_architecture(config.model)
        pretrained = AutoConfig.for_model(**architecture)
        _check_architecture(pretrained, config)
        num_layers = config.layers or pretrained.num_hidden_layers
        super().__init__(replace(config, layers=num_layers, architecture=architecture), target)
        self.pretrained_config = pretrained
        self.spec = spec = _spec_of(pretrained, target)
        self.taps = ()
        self.kv_shape = kv_shape(spec, num_layers)
        self.state_width = spec.hidden_size
        table = torch.zeros(pretrained.vocab_size, spec.hidden_size, dtype=torch.bfloat16)
        self.embed_tokens = table
        self.register_buffer("untied_output", None if pretrained.tie_word_embeddings else table.clone())
        attention = FAMILIES[pretrained.model_type]
        self.layers = nn.ModuleList(DecoderLayer(spec, **attention) for _ in range(num_layers))
        self.norm = Norm(spec)
        self.lm_head = nn.Linear(spec.hidden_size, len(self.d2t), bias=False)

    @property
    def pretrained_output(self) -> Tensor:
        return self.embed_tokens if self.untied_output is None else self.untied_output

    @torch.no_grad()
    def load_pretrained(self, model: Any) -> None:
        """Copies the weights of the transformers model that the config names."""
        kept = torch.linspace(0, len(model.model.layers) - 1, len(self.layers)).round().long().tolist()
        for layer, index in zip(self.layers, kept, strict=True):
            layer.load_state_dict(model.model.layers[index].state_dict())
        self.norm.load_state_dict(model.model.norm.state_dict())
        self.embed_tokens.copy_(model.get_input_embeddings().weight)
        if self.untied_output is not None:
            self.untied_output.copy_(model.get_output_embeddings().weight)

    @torch.no_grad()
    def start_from(self, token_counts: Tensor, embed: Any, output_matrix: Tensor, read: HiddenStatesFn) -> None:
        """Chooses the draft vocabulary, and starts the output layer from the pretrained model's own rows."""
        self.choose_vocabulary(token_counts)
        self.lm_head.weight.copy_(self.initial_output_rows(self.token_ids, output_matrix))

    def initial_output_rows(self, token_ids: Tensor, output_matrix: Tensor) -> Tensor:
        return resized(self.pretrained_output, self.target.vocab_size)[token_ids]

    def read(self, hidden_states: HiddenStates, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        states = embeddings
        for layer in self.layers:
            states = layer(states, positions, attend)
        return states

    def step(self, states: Tensor, embeddings: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self.read({}, embeddings, positions, attend)

    def readout(self, states: Tensor, depth: int) -> Tensor:
        return self.norm(states)

    def step_parts(self) -> StepParts:
        return StepParts(layers=list(self.layers), tap_norms=(), final_norm=self.norm)

    def own_outputs(self) -> list[nn.Linear]:
        return [self.lm_head]


def _read_architecture(name: str) -> dict[str, Any]:
    try:
        pretrained = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"head.model is {name}, which cannot be read: {first_line(error)} Give a Hub name or a model's folder."
        ) from error
    return pretrained.to_diff_dict()


def _check_architecture(pretrained: Any, config: DraftModelConfig) -> None:
    """Refuses a model that `DecoderLayer` would not compute as transformers does."""
    settings = pretrained.to_dict()
    family = pretrained.model_type
    advice = "Choose another, or draft with it untrained by giving its name in --drafter."
    require(family in FAMILIES, f"head.model is a {family} model, and not one of {', '.join(FAMILIES)}. {advice}")
    rope = pretrained.rope_parameters
    has_window = settings.get("sliding_window") and settings.get("use_sliding_window", True)
    unsupported = {
        "quantised weights": settings.get("quantization_config"),
        f"the activation {pretrained.hidden_act}": pretrained.hidden_act != "silu",
        "biases": settings.get("attention_bias") or settings.get("mlp_bias"),
        "a sliding window": has_window and settings["sliding_window"] < pretrained.max_position_embeddings,
        "a partial or dynamic RoPE": rope["rope_type"] not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1,
    }
    for feature, is_present in unsupported.items():
        require(not is_present, f"head.model has {feature}, which we cannot distil. {advice}")
    require(
        (config.layers or 0) <= pretrained.num_hidden_layers,
        f"head.layers is {config.layers}, and {config.model} has {pretrained.num_hidden_layers}. Lower it.",
    )


def _spec_of(pretrained: Any, target: TargetSpec) -> TargetSpec:
    """Returns the sizes of the pretrained model's layers."""
    default_head_dim = pretrained.hidden_size // pretrained.num_attention_heads
    return replace(
        target,
        hidden_size=pretrained.hidden_size,
        intermediate_size=pretrained.intermediate_size,
        num_heads=pretrained.num_attention_heads,
        num_kv_heads=pretrained.num_key_value_heads,
        head_dim=getattr(pretrained, "head_dim", None) or default_head_dim,
        norm_eps=pretrained.rms_norm_eps,
        max_positions=pretrained.max_position_embeddings,
        rope=dict(pretrained.rope_parameters),
    )
