"""Converts between an EAGLE-3 head's taps and the layer ids that SGLang reads under `eagle_config`.

SGLang usually takes an id for the layer whose output is read, which is one less than our tap. For the families that
it runs with DeepSeek's code, it does so only if the first id is 1, and otherwise takes the ids for the taps themselves.
"""

from collections.abc import Sequence

from heads.spec import TargetSpec

DEEPSEEK_LIKE = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "kimi_k25")


def can_express(taps: Sequence[int], target: TargetSpec) -> bool:
    """Tells whether any list of ids makes SGLang read these taps."""
    return target.family not in DEEPSEEK_LIKE or taps[0] != 1


def to_layer_ids(taps: Sequence[int], target: TargetSpec) -> list[int]:
    if target.family in DEEPSEEK_LIKE and taps[0] > 2:
        return list(taps)
    return [tap - 1 for tap in taps]


def from_layer_ids(ids: Sequence[int], target: TargetSpec) -> list[int]:
    if target.family in DEEPSEEK_LIKE and ids and ids[0] > 1:
        return list(ids)
    if target.family == "gpt_oss" and target.num_layers in ids:  # no layer has that number, so they are taps
        return list(ids)
    return [layer_id + 1 for layer_id in ids]
