"""Runs transformers' `generate` as a backend: plain, with prompt lookup, or assisted by a smaller model."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from decode.constants import TRANSFORMERS_MODES
from decode.core.sampling_params import SamplingParams
from decode.core.stats import SpecDecodeStats
from decode.eval.bench.backend import Backend, Reply
from decode.model.checkpoint import ModelCheckpoint
from decode.model.target import Target
from heads.weights import dtype_name
from spec_common.errors import require

# These are Spec-Bench's settings for prompt lookup.
LOOKUP_TOKENS = 10
LOOKUP_NGRAM = 3
PAD_TOKEN_ID = 0


class Mode:
    """Parses a value of `--transformers`, so that a bad one is reported before any weights load."""

    def __init__(self, mode: str, source: ModelCheckpoint, batch_size: int) -> None:
        require(mode, f"--transformers has an empty mode. Write {TRANSFORMERS_MODES}.")
        self.name = "transformers" if mode == "plain" else f"transformers {mode}"
        self.options: dict[str, Any] = {}
        self.assistant: ModelCheckpoint | None = None
        if mode == "plain":
            return
        require(batch_size == 1, f"transformers drafts only at batch size 1. Remove --transformers {mode}.")
        kind, colon, tokens = mode.partition(":")
        if kind == "lookup":
            tokens = tokens if colon else str(LOOKUP_TOKENS)
            require(
                tokens.isdecimal() and int(tokens),
                f"--transformers {mode} has no length above 0. Write {TRANSFORMERS_MODES}.",
            )
            self.options = {"prompt_lookup_num_tokens": int(tokens), "max_matching_ngram_size": LOOKUP_NGRAM}
            return
        self.assistant = ModelCheckpoint(mode, dtype_name(source.dtype), devices=[source.device])
        require(
            self.assistant.spec.tokenizer_hash == source.spec.tokenizer_hash
            and self.assistant.spec.vocab_size == source.spec.vocab_size
            and self.assistant.has_encoder == source.has_encoder,
            f"{mode} cannot assist {source.name}. Name a model of the same family, with the same vocabulary.",
        )


class HFBackend(Backend):
    def __init__(self, mode: Mode, model: Any, target: Target) -> None:
        """Takes as `model` a second copy of the target, as transformers loads it."""
        self.name = mode.name
        self.model = model
        self.target = target
        self.options = dict(mode.options)
        if mode.assistant:
            self.options["assistant_model"] = mode.assistant.load_model()

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        target = self.target
        options = dict(self.options)
        stop_ids = set() if params.ignore_eos else target.eos_ids
        temperature = params.effective_temperature
        if temperature:
            torch.manual_seed((params.seed or 0) % 2**63)
            options |= {"temperature": temperature, "top_k": params.top_k or 0, "top_p": params.top_p or 1.0}
        streamer = _TimingStreamer()
        width = max(map(len, prompts))
        ids = [[PAD_TOKEN_ID] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self.model.generate(
            torch.tensor(ids, device=target.device),
            attention_mask=torch.tensor(mask, device=target.device),
            max_new_tokens=min(params.max_tokens, target.max_positions - width - len(target.prompt_suffix)),
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=list(stop_ids) or None,
            pad_token_id=PAD_TOKEN_ID,
            streamer=streamer,
            **options,
        )
        return [self._reply(streamer, row, stop_ids) for row in range(len(prompts))]

    def _reply(self, streamer: "_TimingStreamer", row: int, stop_ids: set[int]) -> Reply:
        """Returns one row's reply. It ends at its stop token, even if the row is padded after that."""
        tokens: list[int] = []
        times = []
        counts = []
        for seconds, batch in streamer.passes[1:]:  # The first entry holds the prompts.
            new_tokens = _through_stop_token(batch[row].reshape(-1).tolist(), stop_ids)
            tokens += new_tokens
            times.append(seconds)
            counts.append(len(new_tokens))
            if tokens[-1] in stop_ids:
                break
        return Reply(
            length=len(tokens),
            first_token_seconds=times[0],
            seconds=times[-1],
            text=self.target.source.tokenizer.decode(tokens, skip_special_tokens=True),
            tokens=tokens,
            acceptance=SpecDecodeStats.of(counts[1:]),  # The first pass is the prefill.
        )


class _TimingStreamer:
    """Records the tokens that each forward pass emitted, and when."""

    def __init__(self) -> None:
        self.start = perf_counter()
        self.passes: list[tuple[float, Tensor]] = []

    def put(self, tokens: Tensor) -> None:
        self.passes.append((perf_counter() - self.start, tokens))

    def end(self) -> None:
        """Does nothing, but `generate` calls it."""


def _through_stop_token(tokens: list[int], stop_ids: set[int]) -> list[int]:
    """Cuts off whatever follows the first stop token."""
    for index, token in enumerate(tokens):
        if token in stop_ids:
            return tokens[: index + 1]
    return tokens
