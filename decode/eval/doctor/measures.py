"""What the doctor measures of a head. The target answers once, and each variant of the head replays that."""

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
from decode.eval.replay import Replay
from decode.eval.step_timing import step_costs
from decode.model.target import Target
from heads import Head, TargetSpec, build_head
from heads.formats.llama_config import DEFAULT_THETA
from spec_common.data.row_formats import Message

LONG_CONTEXTS = (700, 1400, 2800)  # the last is past 2,048, where a wrong rope tends to show
PROMPTS_A_CONTEXT = 2


@dataclass(frozen=True)
class Variant:
    """The same weights, read in a way that their config might have meant."""

    setting: str  # taps, rope, or one of the head's switches
    stated: Any
    tried: Any
    acceptance_length: float
    first_guess: float


@dataclass(frozen=True)
class Measures:
    tree: TreeShape
    acceptance_length: float
    acceptance_by_depth: list[float]
    acceptance_by_context: dict[int, float]
    first_guess: float  # how often its best guess at the next token is right
    vocabulary_coverage: float
    with_long_chats: float  # the acceptance length to which the variants compare
    variants: list[Variant]
    step_cost: float  # in plain steps

    @property
    def speedup(self) -> float:
        return self.acceptance_length / self.step_cost


def measure(
    target: Target, head: Head, tree: TreeShape, questions: Sequence[Question], params: SamplingParams
) -> Measures:
    prompts = [question.prompt(target.source) for question in questions]
    others = list(_variants(head, target.source.spec))
    taps = [*head.taps, *(tap for setting, _, tried in others if setting == "taps" for tap in tried)]
    replays = [Replay(target, prompts, params, taps)]
    if long_prompts := _long_prompts(target, questions, [request.text for request in replays[0].recorded], params):
        replays.append(Replay(target, long_prompts, params, taps))

    def steps(one: Head, shape: TreeShape, among: Sequence[Replay]) -> list[tuple[int, int]]:
        taken = (step for replay in among for step in replay.steps(HeadDrafter(copy.deepcopy(one), shape)))
        return [(step.context, step.emitted) for step in taken]

    def counted(taken: list[tuple[int, int]]) -> SpecDecodeStats:
        return SpecDecodeStats.of(emitted for _, emitted in taken)

    def first_guess(one: Head) -> float:
        return counted(steps(one, TreeShape(1, 1, 1), replays[:1])).length - 1

    def variant(setting: str, stated: Any, tried: Any) -> Variant:
        other = _with(head, setting, tried)
        return Variant(setting, stated, tried, counted(steps(other, tree, replays)).length, first_guess(other))

    own, on_long = steps(head, tree, replays[:1]), steps(head, tree, replays[1:])
    written = torch.tensor([token for request in replays[0].recorded for token in request.reply])
    return Measures(
        tree=tree,
        acceptance_length=counted(own).length,
        acceptance_by_depth=counted(own).by_depth(tree.depth),
        acceptance_by_context={bound: one.length for bound, one in acceptance_by_context(own + on_long).items()},
        first_guess=first_guess(head),
        vocabulary_coverage=torch.isin(written, head.token_ids).float().mean().item(),
        with_long_chats=counted(own + on_long).length,
        variants=[variant(*other) for other in others],
        step_cost=step_costs(target, copy.deepcopy(head), [tree], prompts[:1], params)[0],
    )


def _variants(head: Head, target: TargetSpec) -> Iterator[tuple[str, Any, Any]]:
    options = vars(head.config)
    for shift in (-1, 1) if "taps" in options else ():
        shifted = [tap + shift for tap in head.taps]
        if shifted[0] >= 0 and shifted[-1] <= target.num_layers:
            yield "taps", list(head.taps), shifted
    ropes = [
        target.rope,
        *({"rope_type": "default", "rope_theta": x} for x in (target.rope["rope_theta"], DEFAULT_THETA)),
    ]
    for number, rope in enumerate(ropes if head.kv_shape.layers and not options.get("native") else ()):
        if rope not in (head.target.rope, *ropes[:number]):
            yield "rope", head.target.rope, rope
    for switch in ("norm_output", "norm_before_residual"):  # they have no tensor that would give them away
        if switch in options:
            yield switch, options[switch], not options[switch]


def _with(head: Head, setting: str, value: Any) -> Head:
    if setting == "rope":
        other = build_head(head.config, replace(head.target, rope=value))
    else:
        other = build_head(replace(head.config, **{setting: value}), head.target)
    other.load_state_dict(head.state_dict(), assign=True)
    other.own_embeddings = head.own_embeddings
    return other


def _long_prompts(
    target: Target, questions: Sequence[Question], replies: Sequence[str], params: SamplingParams
) -> list[list[int]]:
    """Some of the questions again, each at the end of a long chat about the others."""
    asked, earlier = questions[:PROMPTS_A_CONTEXT], list(zip(questions, replies, strict=True))[PROMPTS_A_CONTEXT:]
    history: list[Message] = []
    prompts, turns = [], cycle(earlier)
    for length in LONG_CONTEXTS if earlier else ():
        while not history or len(target.source.chat.ids(history)) < length:
            question, reply = next(turns)
            history += [{"role": "user", "content": question.turns[0]}, {"role": "assistant", "content": reply}]
        prompts += [target.source.chat.ids([*history, {"role": "user", "content": one.turns[0]}]) for one in asked]
    return [prompt for prompt in prompts if len(prompt) + params.max_tokens <= target.max_positions]
