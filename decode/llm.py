"""The Python API, under the names that TensorRT-LLM gives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from threading import Lock
from typing import Any, overload

from rich.progress import track

from decode.cache import KvCacheConfig
from decode.console import log
from decode.drafters.base import DecodingConfig
from decode.drafters.configs import build_drafter
from decode.engine import Engine
from decode.request import Request, SamplingParams
from decode.selfcheck import load_target
from decode.source import ModelSource, first_gpus
from heads.errors import require

Prompt = str | list[int]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]  # up to and including the token that ended the reply
    finish_reason: str | None  # "stop" or "length"
    stop_reason: str | int | None  # the stop string or id that was met; None for the model's own EOS


@dataclass
class RequestOutput:
    request_id: int
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    avg_decoded_tokens_per_iter: float  # the acceptance length


class LLM:
    def __init__(
        self,
        model: str | Path,
        *,
        speculative_config: DecodingConfig | Sequence[DecodingConfig] | None = None,
        kv_cache_config: KvCacheConfig | None = None,
        dtype: str = "auto",
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        pipeline_parallel_size: int = 1,  # the GPUs over which the model's layers are spread
        adapter: str | Path | None = None,  # a LoRA adapter's folder or Hub name
    ) -> None:
        """Several speculative configs draft together, into one tree."""
        require(max_batch_size > 0, f"max_batch_size is {max_batch_size}. Set it above 0.")
        devices = first_gpus(pipeline_parallel_size, "pipeline_parallel_size")
        source = ModelSource(model, dtype, None if adapter is None else str(adapter), devices)
        require(
            max_seq_len is None or 1 < max_seq_len <= source.max_positions,
            f"max_seq_len is {max_seq_len}. {model} takes 2 to {source.max_positions} tokens; choose among those.",
        )
        drafter = build_drafter(speculative_config, source.spec)
        self.tokenizer: Any = source.tokenizer
        self._engine = Engine(load_target(source), drafter, kv_cache_config, max_batch_size, max_seq_len)
        self._ids, self._running = count(), Lock()

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of them
        self, inputs: Prompt, sampling_params: Params = None, use_tqdm: bool = True
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, inputs: Sequence[Prompt], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]: ...

    def generate(self, inputs: Any, sampling_params: Params = None, use_tqdm: bool = True) -> Any:
        """Continues each prompt as it is, with no chat template. A batch shows a progress bar on a terminal."""
        single = isinstance(inputs, str) or (len(inputs) > 0 and isinstance(inputs[0], int))
        prompts = [inputs] if single else list(inputs)
        if not isinstance(sampling_params, Sequence):
            sampling_params = [sampling_params or SamplingParams()] * len(prompts)
        require(
            len(sampling_params) == len(prompts),
            f"There are {len(sampling_params)} sampling_params for {len(prompts)} prompts. Give one, or one each.",
        )
        requests = list(map(self._request, prompts, sampling_params))
        hidden = single or not use_tqdm or not log.is_terminal
        with self._running:
            finished = self._engine.complete(requests)
            for _ in track(finished, "Generating", len(requests), console=log, disable=hidden):
                pass
        outputs = list(map(self._output, prompts, requests))
        return outputs[0] if single else outputs

    def _request(self, prompt: Prompt, params: SamplingParams) -> Request:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=params.add_special_tokens)
        return self._engine.request(prompt, params)

    def _output(self, prompt: Prompt, request: Request) -> RequestOutput:
        return RequestOutput(
            request_id=next(self._ids),
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=request.tokens[: request.prompt_length],
            outputs=[CompletionOutput(0, request.text, request.reply, request.finish_reason, request.stop_reason)],
            finished=True,
            avg_decoded_tokens_per_iter=request.acceptance.length,
        )
