"""Times drafters against plain decoding in the same runtime, by Spec-Bench's method.

Requests run one at a time, and their time includes reading the prompt. All ways of decoding take
their turn on one prompt before the next, so a noisy machine slows them alike.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

import torch
from rich.table import Table

from decode.cache import KvCacheConfig
from decode.console import progress
from decode.drafters.base import Drafter
from decode.engine import Engine
from decode.questions import Question
from decode.request import Acceptance, SamplingParams
from decode.solo import Solo
from decode.source import ModelSource, check_prompt
from decode.target import Target

Generate = Callable[[list[int], SamplingParams], tuple[list[int], Acceptance]]


@dataclass
class Contender:
    name: str
    generate: Generate
    # By question; the turns of one count together.
    tokens: Counter[int] = field(default_factory=Counter)
    seconds: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))
    differences: dict[int, dict[str, Any]] = field(default_factory=dict)
    acceptance: Acceptance = field(default_factory=Acceptance)

    def answer(self, question: int, prompt: list[int], params: SamplingParams) -> list[int]:
        start = time.perf_counter()
        reply, acceptance = self.generate(prompt, params)
        self.seconds[question] += time.perf_counter() - start
        self.tokens[question] += len(reply)
        self.acceptance.steps += acceptance.steps
        return reply

    def speed(self, questions: Sequence[int]) -> float:
        return fmean(self.tokens[question] / self.seconds[question] for question in questions)


def bench(
    target: Target,
    drafters: dict[str, Drafter],
    questions: Sequence[Question],
    params: SamplingParams,
    room: int,  # the most tokens in a chat
    with_transformers: bool = False,
) -> dict[str, Any]:
    source = target.source

    def ours(name: str, drafter: Drafter) -> Contender:
        # Every prompt is read in full, as a peer reads it, and every tree is drafted in full, as in validation.
        engine = Engine(target, drafter, KvCacheConfig(enable_block_reuse=False), 1, room)
        return Contender(name, partial(_generate, engine))

    peers = [Contender("transformers", _transformers(source, target))] if with_transformers else []
    plain, speculative = ours("plain", Drafter()), [ours(*named) for named in drafters.items()]
    # On a GPU, short and long prompts compile different builds of the kernels.
    openings = sorted((source.chat_ids(question.messages()) for question in questions), key=len)
    for contender, prompt in product([plain, *speculative, *peers], [openings[0], openings[-1]]):
        contender.generate(prompt, replace(params, max_tokens=4) if target.device.type == "cpu" else params)

    with progress("Benchmarking", sum(len(question.turns) for question in questions)) as advance:
        for number, question in enumerate(questions):
            replies: list[str] = []
            for _ in question.turns:
                prompt = source.chat_ids(question.messages(replies))
                expected = plain.answer(number, prompt, params)
                for contender in [*speculative, *peers]:
                    if (reply := contender.answer(number, prompt, params)) != expected:
                        difference = first_difference(target, prompt, expected, reply)
                        contender.differences.setdefault(number, {"turn": len(replies) + 1, **difference})
                replies.append(source.tokenizer.decode(expected, skip_special_tokens=True))
                advance()

    summary = partial(_summary, plain=plain, questions=questions)
    return {
        "model": source.name,
        "adapter": source.adapter,
        "device": ", ".join(map(str, dict.fromkeys([target.device, *target.kv_devices]))),
        "dtype": str(target.dtype).removeprefix("torch."),
        "questions": len(questions),
        "max_tokens": params.max_tokens,
        "temperature": params.effective_temperature,
        "plain": summary(plain),
        "drafters": list(map(summary, speculative)),
        "peers": list(map(summary, peers)),
    }


def first_difference(target: Target, prompt: list[int], expected: list[int], found: list[int]) -> dict[str, Any]:
    """In greedy decoding, a gap near 0 is a tie that rounding broke differently, and a large one is a bug."""
    index = next((i for i, (a, b) in enumerate(zip(expected, found, strict=False)) if a != b), None)
    if index is None:
        return {"token": min(len(expected), len(found)) + 1, "logit_gap": None}
    text, encoded = [*prompt, *target.reply_start, *expected[:index]], len(prompt) if target.reply_start else 0
    logits = target.logits(Solo(target, text, encoded).last_state)
    return {"token": index + 1, "logit_gap": (logits[expected[index]] - logits[found[index]]).item()}


def table(report: dict[str, Any]) -> Table:
    title = "{model}, {dtype} on {device}, {questions} questions, temperature {temperature:g}".format(**report)
    rows = Table(title=title)
    rows.add_column("Decoding", overflow="fold")
    for heading in ("Acceptance\nlength", "Tokens/s", "Speed-up", "Same text"):
        rows.add_column(heading, justify="right")
    for row in [*report["peers"], report["plain"], *report["drafters"]]:
        figures = "{acceptance_length:.2f} {tokens_per_second:.1f} {speedup:.2f}x {identical:.0%}".format(**row)
        rows.add_row(row["name"], *figures.split())
    return rows


def _summary(contender: Contender, plain: Contender, questions: Sequence[Question]) -> dict[str, Any]:
    everything, categories = range(len(questions)), defaultdict(list)
    for number, question in enumerate(questions):
        categories[question.category].append(number)
    return {
        "name": contender.name,
        "acceptance_length": contender.acceptance.length,
        "tokens_per_second": contender.speed(everything),
        "speedup": contender.speed(everything) / plain.speed(everything),
        "identical": 1 - len(contender.differences) / len(questions),
        "speedup_by_category": {name: contender.speed(ns) / plain.speed(ns) for name, ns in categories.items()},
        "differences": [{"question": n + 1, **where} for n, where in contender.differences.items()],
    }


def context_needed(source: ModelSource, questions: Sequence[Question], params: SamplingParams) -> int:
    """Enough context for every chat. One that cannot fit is refused now, not minutes into the run."""
    room = 0
    for question in questions:
        prompt = source.chat_ids(question.messages([""] * (len(question.turns) - 1)))
        replies = [0] * (len(question.turns) - 1) * params.max_tokens
        check_prompt(prompt + replies, source.max_positions, source.config.vocab_size)
        # A reply may take more tokens when it is encoded again as history.
        room = max(room, len(prompt) + 4 * len(question.turns) * params.max_tokens)
    return room


def _generate(engine: Engine, prompt: list[int], params: SamplingParams) -> tuple[list[int], Acceptance]:
    (request,) = engine.complete([engine.request(prompt, params)])
    return request.reply, request.acceptance


def _transformers(source: ModelSource, target: Target) -> Generate:
    """Greedy `generate` on a second, stock copy of the model."""
    model = source.load_model()

    def generate(prompt: list[int], params: SamplingParams) -> tuple[list[int], Acceptance]:
        ids = torch.tensor([prompt], device=target.device)
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(params.max_tokens, target.max_positions - len(prompt) - len(target.reply_start)),
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=list(target.eos_ids) or None,
            pad_token_id=0,
        )
        return output[0, len(target.reply_start or prompt) :].tolist(), Acceptance()

    return generate
