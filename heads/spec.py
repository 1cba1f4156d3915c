"""Describes a target to a head: its sizes, its hidden states and its attention function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from torch import Tensor

from spec_kernels import AttentionOptions

HiddenStates = Mapping[int, Tensor]  # [B, T, D] for each tap
Projection = Callable[[Tensor], Tensor]
# The angles of these RoPE types depend on the position alone. The others change with the sequence length.
STATIC_ROPES = ("default", "linear", "llama3", "yarn")
# M-RoPE gives each section of the channels a position of its own. In text they are all equal, which is ordinary RoPE.
MROPE_KEYS = ("mrope_section", "mrope_interleaved")
DEFAULT_ROPE_THETA = 10000.0


def rope_for_heads(rope: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the RoPE of a new head: the target's if that is static and rotates every channel, or else its base."""
    if rope.get("rope_type") not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1:
        return {"rope_type": "default", "rope_theta": rope.get("rope_theta") or DEFAULT_ROPE_THETA}
    is_mrope = rope.get("type") == "mrope"  # Qwen2-VL's name for the default type
    return {key: value for key, value in rope.items() if key not in MROPE_KEYS and not (is_mrope and key == "type")}


class Attend(Protocol):
    """Computes attention for a head. Training and decoding each supply one, which every layer calls in order."""

    def __call__(
        self,
        queries: Tensor,  # [B, H, T, E]
        keys: Tensor,  # [B, Hkv, T, E]: of the new tokens alone, after RoPE
        values: Tensor,  # [B, Hkv, T, Ev]
        options: AttentionOptions,
    ) -> Tensor: ...  # [B, T, H, Ev]

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Stores keys and values in place of a call, for tokens that are attended to but have no queries."""


@dataclass(frozen=True)
class KVShape:
    """Gives the size of one token's entry in a KV cache."""

    layers: int
    heads: int
    key_width: int
    value_width: int

    @property
    def elements_per_token(self) -> int:
        return self.layers * self.heads * (self.key_width + self.value_width)


@dataclass(frozen=True)
class TargetSpec:
    """Identifies a target, and holds the sizes that a head's own layers take from it."""

    name: str
    tokenizer_hash: str
    vocab_size: int
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]
    native_mtp: dict[str, Any] | None = None  # its whole text config, if it was released with an MTP module
    family: str | None = None  # its model_type
    revision: str | None = None  # the branch, tag or commit on the Hub, if one was asked for
    commit: str | None = None  # the commit that was read, if the model came from the Hub

    @property
    def pinned_commit(self) -> str | None:
        """Returns the commit at which to read the model's files, or None if no revision was asked for."""
        return self.commit if self.revision else None

    def located_at(self, other: "TargetSpec") -> Self:
        """Returns these sizes with the other's name and revision."""
        return replace(self, name=other.name, revision=other.revision, commit=other.commit)
