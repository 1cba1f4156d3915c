"""Splits recurrent blocks by their heads or channels, so that each rank also keeps only its part of their states.

transformers' plans leave these blocks whole, or gather the outputs of each of their projections.
"""

from typing import Any

from decode.model.sharding.cut import INPUTS, OUTPUTS, BlockPlan, Cut, require_divisible


def plan_recurrent_block(block: Any, size: int) -> BlockPlan | None:
    """Returns None for any other block. It covers those that `recurrent_layers.MIXERS` replaces."""
    if hasattr(block, "A_log"):
        plan = _plan_mamba2(block, size) if hasattr(block, "D") else _plan_gated_delta_net(block, size)
    elif hasattr(block, "conv") and hasattr(block, "in_proj"):
        plan = _plan_short_convolution(block, size)
    else:
        return None
    plan.cuts["out_proj"] = Cut(INPUTS, size)
    plan.summed = ["out_proj"]
    return plan


def _plan_gated_delta_net(block: Any, size: int) -> BlockPlan:
    require_divisible(block.num_k_heads, "key heads", size)
    by_head = ("A_log", "dt_bias", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba")
    cuts = {name: Cut(OUTPUTS, size) for name in by_head if hasattr(block, name)}
    cuts["conv1d"] = Cut(OUTPUTS, size, (block.key_dim, block.key_dim, block.value_dim))
    if hasattr(block, "in_proj_qkv"):
        cuts["in_proj_qkv"] = cuts["conv1d"]
    return BlockPlan(cuts, _divided(block, size, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"))


def _plan_mamba2(block: Any, size: int) -> BlockPlan:
    """The heads of a group share their keys, their queries and a norm, so a group stays on one rank."""
    require_divisible(block.n_groups if hasattr(block.norm, "group_size") else 1, "groups of heads", size)
    keys_width = block.n_groups * block.ssm_state_size
    convolved = (block.intermediate_size, keys_width, keys_width)
    cuts = dict.fromkeys(("A_log", "dt_bias", "D", "norm"), Cut(OUTPUTS, size))
    cuts["conv1d"] = Cut(OUTPUTS, size, convolved)
    cuts["in_proj"] = Cut(OUTPUTS, size, (block.intermediate_size, *convolved, block.num_heads))
    return BlockPlan(cuts, _divided(block, size, "num_heads", "n_groups", "intermediate_size", "conv_dim"))


def _plan_short_convolution(block: Any, size: int) -> BlockPlan:
    require_divisible(block.conv.in_channels, "channels", size)
    return BlockPlan({"conv": Cut(OUTPUTS, size), "in_proj": Cut(OUTPUTS, size, (1, 1, 1))})


def _divided(block: Any, size: int, *names: str) -> dict[str, int]:
    return {name: getattr(block, name) // size for name in names}
