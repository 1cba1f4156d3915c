"""transformers' own `generate` as a peer: plain, with prompt lookup, or assisted by a smaller model."""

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

# Spec-Bench's settings for prompt lookup.
LOOKUP_TOKENS, LOOKUP_NGRAM = 10, 3


class Mode:
    """What `--transformers` names. It is refused before any weights load."""

    def __init__(self, mode: str, source: ModelCheckpoint, batch_size: int) -> None:
        require(mode, f"--transformers has an empty mode. Write {TRANSFORMERS_MODES}.")
        self.name = "transformers" if mode == "plain" else f"transformers {mode}"
        self.options: dict[str, Any] = {}
        self.assistant: ModelCheckpoint | None = None
        if mode == "plain":
            return
        require(batch_size == 1, f"transformers drafts only at batch size 1. Drop --transformers {mode}.")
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
        ours, theirs = ((s.spec.tokenizer_hash, s.spec.vocab_size, s.has_encoder) for s in (source, self.assistant))
        require(ours == theirs, f"{mode} cannot assist {source.name}. Name a model of its family, with its vocabulary.")


class HFBackend(Backend):
    def __init__(self, mode: Mode, model: Any, target: Target) -> None:
        """`model` is a second copy of the target, as transformers loads it."""
        self.name, self.model, self.target = mode.name, model, target
        self.options = mode.options | ({"assistant_model": mode.assistant.load_model()} if mode.assistant else {})

    def generate(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Reply]:
        target, width, options = self.target, max(map(len, prompts)), dict(self.options)
        stops = set() if params.ignore_eos else target.eos_ids
        if temperature := params.effective_temperature:
            torch.manual_seed((params.seed or 0) % 2**63)
            options |= {"temperature": temperature, "top_k": params.top_k or 0, "top_p": params.top_p or 1.0}
        stream = _Stream()
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=target.device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=ids.device)
        self.model.generate(
            ids,
            attention_mask=mask,
            max_new_tokens=min(params.max_tokens, target.max_positions - width - len(target.prompt_suffix)),
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=list(stops) or None,
            pad_token_id=0,
            streamer=stream,
            **options,
        )
        return [self._reply(stream, row, stops) for row in range(len(prompts))]

    def _reply(self, stream: "_Stream", row: int, stops: set[int]) -> Reply:
        """A row of a batch has ended at its stop token, however long it is padded afterwards."""
        tokens: list[int] = []
        times, counts = [], []
        for seconds, batch in stream.passes[1:]:  # the first holds the prompts
            new = batch[row].reshape(-1).tolist()
            new = new[: next((n for n, token in enumerate(new, start=1) if token in stops), None)]
            tokens += new
            times.append(seconds)
            counts.append(len(new))
            if tokens[-1] in stops:
                break
        return Reply(
            length=len(tokens),
            first_token_seconds=times[0],
            seconds=times[-1],
            text=self.target.source.tokenizer.decode(tokens, skip_special_tokens=True),
            tokens=tokens,
            acceptance=SpecDecodeStats.of(counts[1:]),
        )


class _Stream:
    """A streamer that notes what each pass of the model emitted, and when."""

    def __init__(self) -> None:
        self.start = perf_counter()
        self.passes: list[tuple[float, Tensor]] = []

    def put(self, tokens: Tensor) -> None:
        self.passes.append((perf_counter() - self.start, tokens))

    def end(self) -> None:
        """`generate` calls it, and there is nothing left to note."""
