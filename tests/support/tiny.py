"""Builds tiny seeded models and drafters, which keep the tests offline and quick."""

from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from decode.core.stats import SpecDecodeStats
from decode.core.tree import Tree, TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head import compile as head_compile
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.merged import MergedDrafter
from decode.drafters.registry import build_drafter, parse_drafter
from decode.engine.config import EngineConfig
from decode.engine.engine import Engine
from decode.engine.token_budget import ScheduledStep
from decode.model.checkpoint import ModelCheckpoint
from decode.model.layers import fused_llama
from decode.model.loading.loader import load_target
from heads import HEADS, build_head
from heads.formats.mtp_checkpoint import load_released
from heads.formats.native import SavedHead
from heads.models.draft_model import DraftModel

CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
EOS = 1
VOCAB_SIZE = 300
TAPS = [1, 3, 5]
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 320,
    "initializer_range": 0.15,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "pad_token_id": 0,
}
DEEPSEEK = {
    **{"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    **{"num_experts_per_tok": 2, "moe_intermediate_size": 16, "q_lora_rank": 16, "kv_lora_rank": 16},
    **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12, "num_key_value_heads": 4, "head_dim": None},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
# These families keep the sizes of their language model in a `text_config`, beside these settings.
VISION_LANGUAGE = {
    "gemma3": {"vision_config": TOWER},
    "gemma4": {"vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}},
    "mistral3": {"vision_config": TOWER | {"head_dim": 8}},
    "qwen3_vl": {"vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": {"vision_config": QWEN_TOWER},
    "qwen3_5_moe": {"vision_config": QWEN_TOWER},
}
PROMPTS = [[5, 9, 77], [200], list(range(10, 51)), [8, 3] * 9, list(range(99, 80, -1))]


def tokenizer(template=CHATML, reverse=False):
    """Returns a tokenizer with a token for each byte, and words that fill the rest of the vocabulary."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)]
    pieces += [f"word{n}" for n in range(VOCAB_SIZE - len(pieces))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def model_config(family, **changes):
    """A change of None leaves that key out of the config."""
    sizes = {key: value for key, value in (SIZES | changes).items() if value is not None}
    if family in VISION_LANGUAGE:
        is_tied = sizes["tie_word_embeddings"]
        sizes = {"text_config": sizes, "tie_word_embeddings": is_tied, **deepcopy(VISION_LANGUAGE[family])}
    return AutoConfig.for_model(family, **sizes)


def save_model(folder, family="llama", seed=0, template=CHATML, sharpness=1, **changes):
    """Saves a random model and its tokenizer. `changes` are those of `model_config`."""
    torch.manual_seed(seed)
    config = model_config(family, **changes)
    auto_class = AutoModelForImageTextToText if family in VISION_LANGUAGE else AutoModelForCausalLM
    model = auto_class.from_config(config)
    vary_norms(model)
    model.get_output_embeddings().weight.data *= sharpness
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def load(folder, dtype="float64"):
    return load_target(ModelCheckpoint(folder, dtype))


def read(target, tokens, taps=()):
    """Returns the hidden states of one text [1, T] at `taps`, and its final hidden states."""
    hidden_states = target.read(tokens[0], [tokens.shape[1]], {*taps, target.num_layers})
    return {tap: states[None] for tap, states in hidden_states.items()}


def small_model_for(target):
    """Returns the folder of a narrower model with the target's tokenizer, which is saved once beside the target."""
    folder = Path(f"{target.source.name}-small")
    return folder if folder.exists() else save_model(folder, seed=2, hidden_size=48, num_hidden_layers=2)


def head_config(kind="eagle3", **options):
    defaults = {"draft_vocab_size": 200} | ({"taps": TAPS} if kind == "eagle3" else {})
    return HEADS[kind][0](**defaults | options)


def head(target, scramble=True, **options):
    """Builds an untrained head. `scramble` moves weights away from 0 and 1, which would hide a part from a test."""
    if options.get("kind") == "draft_model" and "model" not in options:
        options["model"] = str(small_model_for(target))
    torch.manual_seed(1)
    made = build_head(head_config(**options), target.source.spec)
    load_released(made)
    if isinstance(made, DraftModel):
        made.load_pretrained(AutoModelForCausalLM.from_pretrained(made.config.model))
    made.copy_embeddings(target.embed)
    made.start_from(
        torch.rand(len(target.lm_head.weight)), target.embed, target.output_matrix, target.hidden_states_of_one
    )
    for weight in made.parameters() if scramble else ():
        weight.data += (0.2 if weight.ndim == 1 else 0.05) * torch.randn_like(weight)
    return made


def save_head(folder, target):
    SavedHead(head(target), target.weights_hash, asdict(TreeShape(3, 2, 6))).save(folder)
    return folder


def drafter(name, target):
    """Builds a drafter from its name on the command line. The name `head` gives an untrained head."""

    def one(part):
        if part == "head":
            return HeadDrafter(head(target, taps=[0, 1, 2]), TreeShape(2, 2, 4))
        return build_drafter(parse_drafter(part, None if part == "lookahead" else 4), target.source.spec)

    return MergedDrafter(list(map(one, name.split("+")))) if "+" in name else one(name)


def vary_norms(model):
    """Randomises the norms' weights, because weights of all ones would hide two swapped norms."""
    for name, weight in model.named_parameters():
        if weight.ndim == 1 and "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)


def decode(target, drafter, prompts, params, **options):
    """Returns the finished requests, in the order of their prompts."""
    engine = Engine(target, drafter, EngineConfig(**options))
    each = params if isinstance(params, list) else [params] * len(prompts)
    requests = list(map(engine.request, prompts, each))
    list(engine.run(requests))
    return requests


def next_plan(engine, draft_size=None, requests=None):
    """Plans a step that verifies whole drafts, by default for every request that has a reply."""
    requests = requests or [request for request in engine.scheduler.running if request.reply]
    assert engine.scheduler.grow(requests)
    num_draft_tokens = len(requests) * ((draft_size or engine.drafter.size) - 1)
    return engine.planner.plan(ScheduledStep({}, requests, num_draft_tokens))


def next_draft_batch(engine, draft_size=None):
    """Returns what the drafter would propose for in the engine's next step."""
    plan = next_plan(engine, draft_size)
    engine.runner.page_table.update(plan.page_updates)
    return engine.runner.draft_batch(plan.propose)


@contextmanager
def fused_passes():
    """Yields a set that gains "target" and "head" as each runs through the fused layers."""
    passes = set()
    run_layers = fused_llama.run_layers

    def watched(states, stack, *others):
        passes.add("head" if len(stack.layers) == 1 else "target")
        return run_layers(states, stack, *others)

    fused_llama.run_layers = head_compile.run_layers = watched
    try:
        yield passes
    finally:
        fused_llama.run_layers = head_compile.run_layers = run_layers


def acceptance(requests):
    return SpecDecodeStats.of(emitted for request in requests for emitted in request.acceptance.steps.elements())


class Oracle(Drafter):
    """Drafts what the target is known to generate. With `decoys`, a wrong sibling comes before each right node."""

    needs_tokens = True
    capturable = True

    def __init__(self, finished, depth=4, decoys=False):
        self.texts = {(*r.tokens[: r.prompt_length], r.params.seed): r.tokens for r in finished}
        self.depth = depth
        self.decoys = decoys
        self.size = self.num_lookahead_slots = 1 + depth * (1 + decoys)

    def prepare_inputs(self, step):
        rows = [self._nodes(request) for request in step.requests]
        padding = [(0, 0, min(node, 1)) for node in range(self.size)]
        return torch.tensor(rows + [padding] * (step.batch_size - len(rows)))

    def propose(self, batch):
        tokens, parents, depths = (field.contiguous() for field in batch.draft_inputs.unbind(2))
        return Tree(tokens, parents, depths, -depths.float(), self.depth)

    def _nodes(self, request):
        text = self.texts[*request.tokens[: request.prompt_length], request.params.seed]
        nodes = [(request.tokens[-1], 0, 0)]
        for depth, token in enumerate((text[len(request.tokens) :] + [0] * self.depth)[: self.depth], start=1):
            parent = len(nodes) - 1
            nodes += [((token + 1) % VOCAB_SIZE, parent, depth)] * self.decoys + [(token, parent, depth)]
        return nodes


def random_tree(batch, nodes, vocab_size, generator=None):
    """Returns a batch of random trees, in which siblings may have the same token."""
    parents = (torch.rand(batch, nodes, generator=generator) * torch.arange(nodes)).long()
    depths = torch.zeros_like(parents)
    scores = torch.zeros(batch, nodes)
    for node in range(1, nodes):
        above = parents[:, node, None]
        depths[:, node] = depths.gather(1, above)[:, 0] + 1
        scores[:, node] = scores.gather(1, above)[:, 0] - torch.rand(batch, generator=generator)
    tokens = torch.randint(vocab_size, (batch, nodes), generator=generator)
    return Tree(tokens, parents, depths, scores, int(depths.max()))


class RandomDrafter(Drafter):
    def __init__(self, nodes=12, vocab_size=VOCAB_SIZE):
        self.size = self.num_lookahead_slots = nodes
        self.vocab_size = vocab_size
        self.generator = torch.Generator().manual_seed(0)

    def propose(self, batch):
        tree = random_tree(len(batch.last_token_ids), self.size, self.vocab_size, self.generator)
        tree.tokens[:, 0] = batch.last_token_ids
        return tree
