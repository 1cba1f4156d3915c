"""Puts one engine under each kind of load that a server meets, and measures it."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

import torch

from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.eval.selftest.full.checkpoint import FIRST_WORDS
from decode.eval.selftest.full.job import Sizes
from decode.llm import LLM

Figures = dict[str, float | None]
# For each time that a request gained tokens, this holds the seconds since its run began and the length of its reply.
Timeline = list[tuple[float, int]]

GIB = 2**30
FORCING_BIAS = 100.0  # No logit of a random model comes near this, so the reply repeats the token that has it.
MIXED_OPTIONS: tuple[dict[str, Any], ...] = (
    {"temperature": 0.7, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "logprobs": 5},
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 50, "min_p": 0.05},
)
RISING_REPLY_LENGTH = 24
ORDINARY_POOL = (0, 0)  # CUDA graphs allocate from other pools.


class CheckFailed(Exception):
    """Says what an engine did wrong."""


class Load:
    """Each public method is one check. It returns its figures, or raises."""

    def __init__(self, llm: LLM, sizes: Sizes) -> None:
        self.llm = llm
        self.engine = llm.engine_thread.engine
        self.on_gpu = self.engine.target.device.type == "cuda"
        self.sizes = sizes
        self.rng = random.Random(0)
        self.params = SamplingParams(sizes.reply_length, ignore_eos=True)
        # A small GPU's cache holds fewer requests at once. Half a reply more leaves room for the drafts.
        request_tokens = sizes.prompt_length + 3 * sizes.reply_length // 2
        self.batch_size = max(1, min(sizes.batch_size, self.engine.context // request_tokens))
        self.graphs_at_start = set(self.engine.graphs.captured if self.engine.graphs else ())
        self.greedy_replies: list[tuple[list[int], list[int]]] = []  # some of them, each after its prompt

    def memory(self) -> Figures:
        """Reports the GPU memory that is left, and how much is stranded between tensors, where no cache can use it."""
        figures: Figures = {"context_tokens": self.engine.context, "graphs": len(self.graphs_at_start)}
        if not self.on_gpu:
            return figures
        torch.cuda.empty_cache()
        segments = [each for each in torch.cuda.memory_snapshot() if tuple(each["segment_pool_id"]) == ORDINARY_POOL]
        stranded_bytes = sum(segment["total_size"] - segment["allocated_size"] for segment in segments)
        free_bytes, _ = torch.cuda.mem_get_info()
        return figures | {"stranded_gib": stranded_bytes / GIB, "free_gib": free_bytes / GIB}

    def decode(self, batch_size: int, **options: Any) -> Figures:
        params = replace(self.params, **options)
        requests = [self.engine.request(self._prompt(), params) for _ in range(batch_size)]
        return _decoding_figures(self._run(requests))

    def decode_known_replies(self, batch_size: int) -> Figures:
        prompts = [self._prompt() for _ in range(batch_size)]
        requests = [self.engine.request(prompt, _repeating(prompt, self.params)) for prompt in prompts]
        timelines = self._run(requests)
        for prompt, request in zip(prompts, requests, strict=True):
            _require_repeats(prompt, request.reply)
        return _decoding_figures(timelines)

    def burst(self) -> Figures:
        """Sends a full batch of prompts of mixed lengths at once."""
        prompts = [self._prompt(self.rng.randint(1, self.sizes.prompt_length)) for _ in range(self.batch_size)]
        params = replace(self.params, max_tokens=1)
        timelines = self._run([self.engine.request(prompt, params) for prompt in prompts])
        waits = [timeline[0][0] for timeline in timelines.values()]
        return {
            "median_first_token_ms": 1000 * median(waits),
            "last_first_token_ms": 1000 * max(waits),
            "prompt_tokens_per_second": sum(map(len, prompts)) / max(waits),
        }

    def long_context(self) -> Figures:
        """Decodes one long request among short ones."""
        length = min(self.sizes.long_prompt_length, self.engine.context // 2)
        long = self.engine.request(self._prompt(length), self.params)
        short = [self.engine.request(self._prompt(), self.params) for _ in range(max(1, self.batch_size // 4))]
        timelines = self._run([long, *short])
        first_token_seconds, _ = timelines[long][0]
        figures = _decoding_figures(timelines)
        return {"prompt_tokens": length, "first_token_ms": 1000 * first_token_seconds, **figures}

    def repeatability(self) -> Figures:
        """Counts the tokens for which one seed gives one text. Rounding may end that, so no count is a failure."""
        prompt = self._prompt()
        params = replace(self.params, temperature=0.7, seed=1)
        first, again, in_batch = (self.engine.request(prompt, params) for _ in range(3))
        self._run([first])
        self._run([again])
        self._run([in_batch, *(self.engine.request(self._prompt(), params) for _ in range(self.batch_size - 1))])
        return {
            "reply_tokens": len(first.reply),
            "same_when_repeated": _common_length(first.reply, again.reply),
            "same_in_a_batch": _common_length(first.reply, in_batch.reply),
        }

    def rising_load(self) -> Figures:
        """Doubles the requests until they outnumber the batch. They mix options, and go through the engine's thread."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        params = replace(self.params, max_tokens=RISING_REPLY_LENGTH)
        for doublings in range(self.sizes.batch_size.bit_length() + 1):
            prompts = [self._prompt(self.sizes.prompt_length // 4) for _ in range(2**doublings)]
            each_params = [
                _repeating(prompt, replace(params, **MIXED_OPTIONS[index % len(MIXED_OPTIONS)]))
                for index, prompt in enumerate(prompts)
            ]
            for prompt, output in zip(prompts, self.llm.generate(prompts, each_params, use_tqdm=False), strict=True):
                if output.error:
                    raise output.error
                _require_repeats(prompt, output.outputs[0].token_ids)
        peak_gib = torch.cuda.max_memory_reserved() / GIB if self.on_gpu else None
        return {"requests": len(prompts), "peak_memory_gib": peak_gib}

    def graphs(self) -> Figures:
        """Checks that the load so far was served by the graphs that were captured at start."""
        graphs = self.engine.graphs
        if not (graphs and graphs.replays):
            raise CheckFailed("no graph was replayed")
        if set(graphs.captured) != self.graphs_at_start:
            raise CheckFailed(
                f"the graphs changed under load: there were {len(self.graphs_at_start)} at start, "
                f"and there are {len(graphs.captured)} now"
            )
        return {"graphs": len(graphs.captured), "replays": graphs.replays}

    def _prompt(self, length: int | None = None) -> list[int]:
        words = range(len(FIRST_WORDS), self.engine.target.vocab_size)
        return self.rng.choices(words, k=length or self.sizes.prompt_length)

    def _run(self, requests: Sequence[Request]) -> dict[Request, Timeline]:
        timelines: dict[Request, Timeline] = {request: [] for request in requests}
        start = time.perf_counter()
        for request in self.engine.run(requests):
            timelines[request].append((time.perf_counter() - start, len(request.tokens) - request.prompt_length))
        for request in requests:
            if request.error:
                raise request.error
            if len(request.reply) != request.params.max_tokens:
                raise CheckFailed(f"a reply has {len(request.reply)} tokens, and not {request.params.max_tokens}")
        for request in dict.fromkeys([requests[0], requests[-1]]):
            if not request.params.effective_temperature and not request.params.logit_bias:
                self.greedy_replies.append((request.tokens[: request.prompt_length], request.reply))
        return timelines


def _decoding_figures(timelines: dict[Request, Timeline]) -> Figures:
    """Measures the time in which every request was decoding: after the last prefill, and before the first one ended."""
    start = max(timeline[0][0] for timeline in timelines.values())
    end = min(timeline[-1][0] for timeline in timelines.values())
    step_seconds = []
    rates = []
    for timeline in timelines.values():
        within = [(seconds, length) for seconds, length in timeline if start <= seconds <= end]
        if len(within) < 2:
            raise CheckFailed("the requests never decoded together")
        first_seconds, first_length = within[0]
        last_seconds, last_length = within[-1]
        step_seconds.append((last_seconds - first_seconds) / (len(within) - 1))
        rates.append((last_length - first_length) / (last_seconds - first_seconds))
    return {
        "step_ms": 1000 * fmean(step_seconds),
        "tokens_per_second": sum(rates),
        "acceptance_length": fmean(request.acceptance.length for request in timelines),
    }


def _repeating(prompt: list[int], params: SamplingParams) -> SamplingParams:
    """Returns parameters with which the reply repeats the prompt's last token, however the logits are rounded."""
    return replace(params, logit_bias={prompt[-1]: FORCING_BIAS})


def _require_repeats(prompt: list[int], reply: Sequence[int]) -> None:
    if set(reply) != {prompt[-1]}:
        raise CheckFailed(f"a reply has other tokens than the one that its logit_bias forces, {prompt[-1]}")


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=True))
    return next((index for index, (one, other) in pairs if one != other), len(first))
