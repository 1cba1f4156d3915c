"""Measures a head for the doctor. The target generates once, and the head and its variants replay those replies."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import torch

from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats, acceptance_by_context
from decode.core.tree import TreeShape
from decode.drafters.head.drafter import HeadDrafter
from decode.eval.prompts import Question
from decode.eval.replay import Replay, Step
from decode.eval.step_timing import step_costs
from decode.model.target import Target
from heads import Head, TargetSpec, build_head
from heads.spec import DEFAULT_ROPE_THETA
from spec_common.data.messages import Message

LONG_CONTEXTS = (700, 1400, 2800)  # The last is past 2,048 tokens, where wrong RoPE parameters tend to show.
PROMPTS_PER_CONTEXT = 2
SWITCHES = ("norm_output", "norm_before_residual")  # No tensor in a checkpoint reveals their values.


@dataclass(frozen=True)
class Variant:
    """Holds the results of the same weights with one setting changed, in case the config has that setting wrong."""

    setting: str  # taps, rope, or one of SWITCHES
    stated: Any
    tried: Any
    acceptance_length: float
    first_guess: float


@dataclass(frozen=True)
class Measures:
    """Holds all measurements of a head. The field names are the keys of `doctor --json`."""

    tree: TreeShape
    acceptance_length: float
    acceptance_by_depth: list[float]
    acceptance_by_context: dict[int, float]
    first_guess: float  # how often the top draft token at depth 1 is accepted
    vocabulary_coverage: float  # the share of generated tokens that are in the draft vocabulary
    with_long_chats: float  # the acceptance length over short and long prompts, as the variants' is
    variants: list[Variant]
    step_cost: float  # the time of a step, as a multiple of a plain decode step's

    @property
    def speedup(self) -> float:
        return self.acceptance_length / self.step_cost


def measure(
    target: Target, head: Head, tree: TreeShape, questions: Sequence[Question], params: SamplingParams
) -> Measures:
    """Measures the head's acceptance and step cost, and the acceptance of each variant of its settings."""
    prompts = [question.prompt(target.source) for question in questions]
    alternatives = list(_alternative_settings(head, target.source.spec))
    taps = list(head.taps)
    for setting, _, tried in alternatives:
        if setting == "taps":
            taps += tried
    replay = Replay.generate(target, prompts, params, taps)
    long_prompts = _long_prompts(target, questions, [request.text for request in replay.recorded], params)
    long_replays = [Replay.generate(target, long_prompts, params, taps)] if long_prompts else []

    variants = []
    for setting, stated, tried in alternatives:
        changed = _with_setting(head, setting, tried)
        length = _stats(_replay_steps(changed, tree, [replay, *long_replays])).length
        variants.append(Variant(setting, stated, tried, length, _first_draft_accuracy(changed, replay)))

    steps = _replay_steps(head, tree, [replay])
    all_steps = steps + _replay_steps(head, tree, long_replays)
    by_context = acceptance_by_context([(step.context, step.emitted) for step in all_steps])
    generated = torch.tensor([token for request in replay.recorded for token in request.reply])
    return Measures(
        tree=tree,
        acceptance_length=_stats(steps).length,
        acceptance_by_depth=_stats(steps).by_depth(tree.depth),
        acceptance_by_context={bound: stats.length for bound, stats in by_context.items()},
        first_guess=_first_draft_accuracy(head, replay),
        vocabulary_coverage=torch.isin(generated, head.token_ids).float().mean().item(),
        with_long_chats=_stats(all_steps).length,
        variants=variants,
        step_cost=step_costs(target, copy.deepcopy(head), [tree], prompts[:1], params)[0],
    )


def _replay_steps(head: Head, shape: TreeShape, replays: Sequence[Replay]) -> list[Step]:
    steps = []
    for replay in replays:
        steps += replay.steps(HeadDrafter(copy.deepcopy(head), shape))  # A drafter casts and packs its head in place.
    return steps


def _stats(steps: Sequence[Step]) -> SpecDecodeStats:
    return SpecDecodeStats.of(step.emitted for step in steps)


def _first_draft_accuracy(head: Head, replay: Replay) -> float:
    return _stats(_replay_steps(head, TreeShape(1, 1, 1), [replay])).length - 1


def _alternative_settings(head: Head, target: TargetSpec) -> Iterator[tuple[str, Any, Any]]:
    """Yields each setting that configs often have wrong, with its stated value and a value to try."""
    options = vars(head.config)
    if "taps" in options:
        for shift in (-1, 1):
            shifted = [tap + shift for tap in head.taps]
            if shifted[0] >= 0 and shifted[-1] <= target.num_layers:
                yield "taps", list(head.taps), shifted
    if head.kv_shape.layers and head.taps and not options.get("native") and not options.get("rope_theta"):
        unscaled = {"rope_type": "default", "rope_theta": target.rope["rope_theta"]}
        default = {"rope_type": "default", "rope_theta": DEFAULT_ROPE_THETA}
        seen = [head.target.rope]
        for rope in (target.rope, unscaled, default):
            if rope not in seen:
                seen.append(rope)
                yield "rope", head.target.rope, rope
    for switch in SWITCHES:
        if switch in options:
            yield switch, options[switch], not options[switch]


def _with_setting(head: Head, setting: str, value: Any) -> Head:
    """Returns a head that shares the weights of `head`, with one setting changed."""
    if setting == "rope":
        changed = build_head(head.config, replace(head.target, rope=value))
    else:
        changed = build_head(replace(head.config, **{setting: value}), head.target)
    changed.load_state_dict(head.state_dict(), assign=True)
    changed.own_embeddings = head.own_embeddings
    return changed


def _long_prompts(
    target: Target, questions: Sequence[Question], replies: Sequence[str], params: SamplingParams
) -> list[list[int]]:
    """Returns prompts that ask the first questions again, after a long chat that is made of the other questions."""
    exchanges = list(zip(questions, replies, strict=True))[PROMPTS_PER_CONTEXT:]
    if not exchanges:
        return []
    chat = target.source.chat
    endless_exchanges = cycle(exchanges)
    history: list[Message] = []
    prompts = []
    for length in LONG_CONTEXTS:
        while not history or len(chat.ids(history)) < length:
            question, reply = next(endless_exchanges)
            history += [{"role": "user", "content": question.turns[0]}, {"role": "assistant", "content": reply}]
        for question in questions[:PROMPTS_PER_CONTEXT]:
            its_format = chat.with_template_kwargs(question.template_kwargs)
            prompts.append(its_format.ids([*history, {"role": "user", "content": question.turns[0]}]))
    return [prompt for prompt in prompts if len(prompt) + params.max_tokens <= target.max_positions]
