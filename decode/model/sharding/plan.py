"""Plans how a model's layers are split, from the plans that transformers keeps in each family's config.

A block is split only if we follow every rule that names a part of it. Any other block stays whole on every rank.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from decode.model.device_map import find_decoder
from decode.model.sharding.cut import EXPERTS, INPUTS, OUTPUTS, BlockPlan, Cut, Indivisible, require_divisible
from decode.model.sharding.recurrent import plan_recurrent_block

# These are transformers' names for the ways to split a module.
BY_OUTPUTS = ("colwise", "unit_colwise", "colwise_gather_output")
BY_INPUTS = ("rowwise", "unit_rowwise", "rowwise_split_input")
ONLY_FOR_GRADIENTS = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
BY_EXPERTS = "grouped_gemm"
STACKED_MLPS = {"gate_up_proj": "packed_rowwise", "down_proj": "colwise"}
# transformers' plans leave these blocks whole, or differ between its releases.
EXTRA_RULES = {
    "deepseek_v3": {
        **{f"self_attn.{name}": "colwise" for name in ("q_proj", "q_b_proj", "kv_b_proj")},
        "self_attn.o_proj": "rowwise",
    },
    "gpt_oss": {
        **{f"self_attn.{name}": "colwise" for name in ("q_proj", "k_proj", "v_proj", "sinks")},
        "self_attn.o_proj": "rowwise",
    },
    "llama4_text": {f"feed_forward.experts.{name}": style for name, style in STACKED_MLPS.items()},
    "nemotron_h": {
        **{f"{block}.up_proj": "colwise" for block in ("mixer", "mixer.shared_experts")},
        **{f"{block}.down_proj": "rowwise" for block in ("mixer", "mixer.shared_experts")},
    },
}
KV_PROJECTIONS = ("k_proj", "v_proj")
# In these families an MoE block only adds its shared expert to the routed ones, so that one all-reduce serves both.
ADDS_SHARED_EXPERT = ("deepseek_v2", "deepseek_v3", "glm4_moe", "llama4_text", "qwen3_next", "qwen3_5_moe_text")
SHARED_EXPERTS = ("shared_expert", "shared_experts")


@dataclass
class ShardPlan:
    blocks: dict[str, BlockPlan] = field(default_factory=dict)  # by each block's name in the model
    reasons: dict[str, str] = field(default_factory=dict)  # why a block stays whole, by its name within a layer
    whole_share: float = 1.0  # the share of the layers' weights that every rank holds whole

    @property
    def cuts(self) -> dict[str, Cut]:
        """Returns the cuts by the name in the model of the module or the parameter that each applies to."""
        return {join(name, part): cut for name, block in self.blocks.items() for part, cut in block.cuts.items()}

    def tensors_to_cut(self, model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor, Cut]]:
        """Yields each parameter or buffer that is split, with its module, its name there and its cut."""
        cuts = self.cuts
        for path, module in model.named_modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                cut = cuts.get(join(path, name)) or cuts.get(path)
                if cut and cut.applies_to(tensor):
                    yield module, name, tensor, cut

    def explain_whole_blocks(self) -> str:
        return "; ".join(f"{name} cannot be split, because {reason}" for name, reason in self.reasons.items())


def join(*names: str) -> str:
    return ".".join(filter(None, names))


def plan_shards(model: Any, num_layers: int, size: int) -> ShardPlan:
    """Plans for `size` ranks. `model` needs no weights. All that lies outside its layers stays whole."""
    decoder = find_decoder(model, num_layers)
    assert decoder is not None
    body, layers = decoder
    config: Any = body.config
    paths = {module: path for path, module in model.named_modules()}
    rules = _rules_within_a_layer(config, paths[layers].rpartition(".")[2])
    plan = ShardPlan()
    for layer in layers:
        for name, block in layer.named_modules():
            try:
                block_plan = plan_recurrent_block(block, size) or _plan_block(block, _styles(block, name, rules), size)
            except Indivisible as reason:
                plan.reasons[name] = str(reason)
            else:
                if block_plan:
                    plan.blocks[paths[block]] = block_plan
    if config.model_type in ADDS_SHARED_EXPERT:
        _sum_experts_once(plan)
    split_weights = sum(tensor.numel() for _, _, tensor, _ in plan.tensors_to_cut(model))
    plan.whole_share = 1 - split_weights / sum(weight.numel() for weight in layers.parameters())
    return plan


def _rules_within_a_layer(config: Any, stack_name: str) -> dict[str, str]:
    """Returns transformers' style for each name within a layer. Its plan for experts overrides the other."""
    rules = {**(config.base_model_tp_plan or {}), **(getattr(config, "base_model_ep_plan", None) or {})}
    prefix = f"{stack_name}.*."
    within = {name.removeprefix(prefix): style for name, style in rules.items() if name.startswith(prefix)}
    return within | EXTRA_RULES.get(config.model_type, {})


def _styles(block: nn.Module, name: str, rules: Mapping[str, str]) -> dict[str, str]:
    """Returns the styles of a block's own parameters and linear modules."""
    parts = [part for part, _ in block.named_parameters(recurse=False)]
    parts += [part for part, module in block.named_children() if isinstance(module, nn.Linear)]
    pattern = re.sub(r"\b\d+\b", "*", name)
    styles = {part: rules.get(join(pattern, part)) for part in parts}
    return {part: style for part, style in styles.items() if style and style not in ONLY_FOR_GRADIENTS}


def _plan_block(block: Any, styles: Mapping[str, str], size: int) -> BlockPlan | None:
    if not styles:
        return None
    if BY_EXPERTS in styles.values():
        return _plan_experts(block, len(getattr(block, next(iter(styles)))), size)
    if styles == STACKED_MLPS:
        return _plan_stacked_mlps(block, size)
    if getattr(block, "activation_sparsity", 0):  # transformers' plan for Gemma 3n overlooks this.
        raise Indivisible("its activation depends on the mean and the spread of all its units")
    for style in styles.values():
        if style not in (*BY_OUTPUTS, *BY_INPUTS):
            raise Indivisible(f"transformers splits it in a way that we do not implement ({style})")

    plan = BlockPlan()
    plan.summed = [name for name, style in styles.items() if style in BY_INPUTS]
    plan.gathered = [name for name, style in styles.items() if style == "colwise_gather_output"]
    plan.whole_input = [name for name, style in styles.items() if style == "rowwise_split_input"]
    split_throughout = [name for name in plan.summed if name not in plan.whole_input]
    if not split_throughout and len(plan.gathered) + len(plan.whole_input) < len(styles):
        raise Indivisible("transformers' plan does not join its parts again")
    plan.cuts = {name: Cut(INPUTS if name in plan.summed else OUTPUTS, size) for name in styles}
    if split_throughout and "Attention" in type(block).__name__:
        _keep_heads_whole(plan, block, getattr(block, split_throughout[0]).in_features, size)
    for name, cut in plan.cuts.items():
        part = getattr(block, name)
        shape = part.shape if isinstance(part, Tensor) else part.weight.shape
        require_divisible(shape[cut.dim], f"{'inputs' if cut.dim == INPUTS else 'outputs'} of {name}", cut.parts)
    return plan


def _keep_heads_whole(plan: BlockPlan, attention: Any, output_width: int, size: int) -> None:
    """Gives each rank whole heads. With fewer KV heads than ranks, each rank holds the one that its queries read."""
    head_width = getattr(attention, "v_head_dim", None) or getattr(attention, "head_dim", None)
    heads = output_width // head_width if head_width else attention.config.num_attention_heads
    kv_heads = heads // getattr(attention, "num_key_value_groups", 1)
    require_divisible(heads, "heads", size)
    if size % kv_heads:
        require_divisible(kv_heads, "KV heads", size)
    elif kv_heads < size:
        plan.cuts |= {name: Cut(OUTPUTS, kv_heads) for name in KV_PROJECTIONS if name in plan.cuts}
        plan.sizes["num_key_value_groups"] = heads // size


def _plan_experts(block: Any, num_experts: int, size: int) -> BlockPlan:
    """Gives each rank whole experts."""
    require_divisible(num_experts, "experts", size)
    cuts = {"": Cut(EXPERTS, size)}
    if not hasattr(block, "num_experts"):  # It is a part of the experts, such as a norm for each of them.
        return BlockPlan(cuts)
    return BlockPlan(cuts, {"num_experts": num_experts // size}, summed=[""], routes_tokens=True)


def _plan_stacked_mlps(experts: Any, size: int) -> BlockPlan:
    """Gives each rank a part of every expert. Llama 4 runs all experts on all tokens, with weights [E, in, out]."""
    require_divisible(experts.down_proj.shape[1], "inputs of down_proj", size)
    return BlockPlan({"gate_up_proj": Cut(2, size, (1, 1)), "down_proj": Cut(1, size)}, summed=[""])


def _sum_experts_once(plan: ShardPlan) -> None:
    """Moves the all-reduces of the routed and the shared experts to the block that adds the two."""
    for name, routed in list(plan.blocks.items()):
        parent = name.rpartition(".")[0]
        shared = [plan.blocks[join(parent, part)] for part in SHARED_EXPERTS if join(parent, part) in plan.blocks]
        if routed.summed == [""] and shared:
            routed.summed = []
            shared[0].summed = []
            plan.blocks[parent] = BlockPlan(summed=[""])
