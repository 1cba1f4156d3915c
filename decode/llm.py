"""Provides `LLM`, the Python API, with the names that TensorRT-LLM uses."""

import gc
import logging
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, Self, overload

import torch
from rich.progress import track

from decode.core.hardware import first_gpus
from decode.core.request import Request
from decode.core.sampling_params import SamplingParams
from decode.drafters.base import DecodingConfig, Drafter
from decode.drafters.head.configs import HeadDecodingConfig
from decode.drafters.head.drafter import HeadDrafter, HeadIdentity
from decode.drafters.merged import MergedDrafter
from decode.drafters.registry import build_drafter
from decode.engine.admission import DraftTooLong
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphConfig
from decode.engine.drafter_update import replace_engine, update_drafter
from decode.engine.engine import Engine
from decode.engine.engine_thread import SHUT_DOWN, EngineThread, Prompt
from decode.engine.outputs import RequestOutput
from decode.engine.runner.tensor_parallel import target_on_ranks
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import ModelCheckpoint
from decode.parallel.ranks import check_size, close_with, follow_unless_first
from decode.verify.base import Verifier
from spec_common.console import log
from spec_common.errors import InputError, require

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Generates text with a model. Any thread may call it, and the requests of all threads share one batch."""

    def __init__(
        self,
        model: str | Path,
        tokenizer: Any = None,  # a folder, a Hub name or a transformers tokenizer; by default the model's
        *,
        speculative_config: DecodingConfig | Sequence[DecodingConfig] | None = None,
        acceptance: Verifier | None = None,
        adaptive_draft: bool | None = None,  # whether the draft shrinks where a smaller one is faster
        kv_cache_config: KvCacheConfig | None = None,
        dtype: str = "auto",
        weights: str | None = None,  # on a CPU, "bfloat16" or "int8" rounds the target's weights
        max_batch_size: int = 32,
        max_seq_len: int | None = None,
        max_num_tokens: int | None = None,  # the token budget: the rows of one step, for its prompts and its drafts
        disable_overlap_scheduler: bool = False,
        cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig(),  # noqa: B008 (it is frozen)
        pipeline_parallel_size: int = 1,  # the GPUs over which the model's layers are spread
        adapter: str | Path | None = None,  # a LoRA adapter's folder or Hub name
        tensor_parallel_size: int = 1,  # the processes over which each layer is sharded
        trust_remote_code: bool = False,
        revision: str | None = None,  # a branch, tag or commit of a model on the Hub
    ) -> None:
        """Loads the model. If several speculative configs are given, their drafts are merged into one tree.

        With tensor parallelism under torchrun, this returns only on rank 0. The other ranks exit when that one does.
        """
        check_size(tensor_parallel_size, "tensor_parallel_size", pipeline_parallel_size, "pipeline_parallel_size")
        follow_unless_first(tensor_parallel_size)
        require(
            not trust_remote_code,
            "trust_remote_code is set, and running a checkpoint's own code is not supported. "
            "Remove it: a model that transformers supports loads without it.",
        )
        require(
            isinstance(max_batch_size, Integral) and max_batch_size > 0,
            f"max_batch_size is {max_batch_size!r}. Set it to a whole number above 0.",
        )
        require(max_num_tokens is None or max_num_tokens > 0, f"max_num_tokens is {max_num_tokens}. Set it above 0.")
        require(
            not kv_cache_config or isinstance(kv_cache_config, KvCacheConfig),
            f"kv_cache_config is {kv_cache_config!r:.80}. Give a KvCacheConfig, or None for the default.",
        )
        require(
            isinstance(cuda_graph_config, CudaGraphConfig | None),
            f"cuda_graph_config is {cuda_graph_config!r:.80}. Give a CudaGraphConfig, or None for no graphs.",
        )
        configs = _as_config_list(speculative_config)
        verifier = _resolve_verifier(acceptance, configs)
        if adaptive_draft is None and any(config.draft_len_schedule for config in configs):
            adaptive_draft = False  # The schedule has said how much to draft.

        devices = first_gpus(pipeline_parallel_size, "pipeline_parallel_size")
        adapter_name = None if adapter is None else str(adapter)
        open_checkpoint = partial(
            ModelCheckpoint, model, dtype, adapter_name, tokenizer=tokenizer, weights=weights, revision=revision
        )
        source = open_checkpoint(devices=devices)
        require(
            max_seq_len is None or 1 < max_seq_len <= source.max_positions,
            f"max_seq_len is {max_seq_len}. {model} takes 2 to {source.max_positions} tokens; choose among those.",
        )
        drafter = build_drafter(configs, source.spec)
        config = EngineConfig(
            kv_cache=kv_cache_config or KvCacheConfig(),
            max_batch_size=max_batch_size,
            max_seq_len=max_seq_len,
            max_num_tokens=max_num_tokens,
            verifier=verifier,
            adaptive_draft=adaptive_draft,
            draft_limit=_draft_limit(configs),
            overlap=False if disable_overlap_scheduler else None,
            cuda_graphs=cuda_graph_config,
        )
        with ExitStack() as ranks:
            target = ranks.enter_context(target_on_ranks(source, open_checkpoint, tensor_parallel_size, [drafter]))
            engine = Engine(target, drafter, config)
            self._ranks = ranks.pop_all()
        self._head_configs = [config for config in configs if isinstance(config, HeadDecodingConfig)]
        for head_config, head_drafter in zip(self._head_configs, head_drafters(drafter), strict=False):
            path = str(head_config.speculative_model or model)
            head_drafter.identity = HeadIdentity.of(path, head_drafter.trained_head)
        self._head_lock = Lock()  # Heads are loaded one at a time.
        self.tokenizer: Any = target.source.tokenizer
        self._engine_thread: EngineThread | None = EngineThread(engine)
        self._close_ranks = close_with(self._engine_thread, self._ranks)

    @property
    def engine_thread(self) -> EngineThread:
        """Returns the thread that runs the engine, unless `shutdown` has been called."""
        engine_thread = self._engine_thread
        if engine_thread is None:
            raise InputError(SHUT_DOWN)
        return engine_thread

    @overload
    def generate(  # type: ignore[overload-overlap]  # a str is also a sequence of them
        self, inputs: Prompt, sampling_params: Params = None, use_tqdm: bool = True
    ) -> RequestOutput: ...

    @overload
    def generate(
        self, inputs: Sequence[Prompt], sampling_params: Params = None, use_tqdm: bool = True
    ) -> list[RequestOutput]: ...

    def generate(self, inputs: Any, sampling_params: Params = None, use_tqdm: bool = True) -> Any:
        """Continues each prompt as it is, with no chat template. A batch shows a progress bar on a terminal.

        In a batch, a request has an `error` if its draft is refused, its drafter fails or its logits are not finite.
        The others go on.
        """
        single = isinstance(inputs, str | Mapping) or (len(inputs) > 0 and isinstance(inputs[0], Integral))
        prompts = [inputs] if single else list(inputs)
        if not isinstance(sampling_params, Sequence):
            sampling_params = [sampling_params or SamplingParams()] * len(prompts)
        require(
            len(sampling_params) == len(prompts),
            f"There are {len(sampling_params)} sampling_params for {len(prompts)} prompts. Give one, or one each.",
        )
        outputs = list(map(self._prepare, prompts, sampling_params))
        hide_progress = single or not use_tqdm or not log.is_terminal
        try:
            self.engine_thread.submit([output for output in outputs if not output.finished])
            by_future = {output.ended: output for output in outputs}
            completed = as_completed(by_future)
            for future in track(completed, "Generating", len(outputs), console=log, disable=hide_progress):
                if by_future[future].step_failed:  # The error is raised below, so no one would get the other replies.
                    break
        finally:
            for output in outputs:
                output.abort()
        for output in outputs:
            if output.error and (single or output.step_failed):
                raise output.error
        return outputs[0] if single else outputs

    def generate_async(
        self, inputs: Prompt, sampling_params: SamplingParams | None = None, streaming: bool = False
    ) -> RequestOutput:
        """Submits one prompt, and returns at once. The result can be waited for, awaited or iterated."""
        output = self.engine_thread.prepare(inputs, sampling_params or SamplingParams(), streaming)
        self.engine_thread.submit([output])
        return output

    def load_head(self, path: str | Path | None = None) -> None:
        """Replaces the head between two steps, while requests go on. Without `path`, it is read again from its place.

        The new head must have the running one's kind and layers, and drafts the same trees. Where there is no head
        yet, it joins the other drafters. If it cannot be loaded, this raises `InputError`, and nothing changes.
        """
        require(path is None or str(path), "The head's path is empty. Name a folder or a Hub model.")
        with self._head_lock:
            config = self._head_config(path)
            identity = _load_head(self.engine_thread, config)
            self._head_configs = [config]
        logging.getLogger(__name__).info("The head is now %s, whose weights have the hash %s.", *identity)

    def shutdown(self) -> None:
        """Cancels the requests under way, ends the other ranks, and frees the model and the cache."""
        if self._engine_thread:
            self._engine_thread.shutdown()
            self._close_ranks()
            self._engine_thread = None
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _head_config(self, path: str | Path | None) -> HeadDecodingConfig:
        """Returns the config of the head at `path`, which keeps the running head's other settings."""
        num_heads = len(head_drafters(self.engine_thread.engine.drafter))
        require(
            num_heads == len(self._head_configs) <= 1,
            f"There are {num_heads} heads in use, and only a single head that a config has built can be replaced. "
            "Start again with the drafter that you want.",
        )
        if not num_heads:
            require(path is not None, "There are 0 heads in use, so none can be read again. Give the path of one.")
            return HeadDecodingConfig(speculative_model=path)
        (config,) = self._head_configs
        return config if path is None else replace(config, speculative_model=path, speculative_model_dir=None)

    def _prepare(self, prompt: Prompt, params: SamplingParams) -> RequestOutput:
        """Prepares one prompt of a batch. If its draft is too long, it returns an output that has already failed."""
        try:
            return self.engine_thread.prepare(prompt, params)
        except DraftTooLong as error:
            text, ids = self.engine_thread.encode(prompt, params.add_special_tokens)
            requests = [Request(ids, params, self.tokenizer, set(), len(ids)) for _ in range(params.n)]
            output = RequestOutput(text, ids, requests, False, deque())
            for request in requests:
                request.fail(DraftTooLong(*error.args))  # The original's traceback would keep the engine alive.
                output.publish(request, "")
            return output


def head_drafters(drafter: Drafter) -> list[HeadDrafter]:
    """Returns the parts of a drafter that draft with a head."""
    return [part for part in drafter.parts if isinstance(part, HeadDrafter)]


def loaded_heads(drafter: Drafter) -> list[HeadIdentity]:
    """Says which heads an `LLM`'s drafter has at this moment."""
    return [part.identity for part in head_drafters(drafter) if part.identity]


def _load_head(engine_thread: EngineThread, config: HeadDecodingConfig) -> HeadIdentity:
    """Reads and packs the head on the caller's thread, so that requests wait only while it is put in place."""
    engine = engine_thread.engine
    target = engine.target
    running = next(iter(head_drafters(engine.drafter)), None)
    head = running.replacement(config.load(target.source.spec)) if running else config.build(target.source.spec)
    assert isinstance(head, HeadDrafter)
    head.identity = HeadIdentity.of(str(config.speculative_model or target.source.name), head.trained_head)
    head.compile(target)
    if running:
        take_over = partial(running.take_over, head, target, engine.runner.store)
        engine_thread.call_between_steps(partial(update_drafter, engine, take_over))
    else:
        others = [part for part in engine.drafter.parts if type(part) is not Drafter]
        drafter = MergedDrafter([*others, head]) if others else head
        engine_thread.call_between_steps(partial(replace_engine, engine_thread, drafter))
    return head.identity


def _as_config_list(configs: DecodingConfig | Sequence[DecodingConfig] | None) -> list[DecodingConfig]:
    if configs is None:
        return []
    listed = list(configs) if isinstance(configs, Sequence) else [configs]
    require(
        all(isinstance(config, DecodingConfig) for config in listed),
        f"speculative_config is {configs!r:.80}. Give a config such as NGramDecodingConfig(), or a list of them.",
    )
    return listed


def _resolve_verifier(acceptance: Verifier | None, configs: Sequence[DecodingConfig]) -> Verifier | None:
    """Returns the verifier that `acceptance` or the configs ask for. They must not ask for different ones."""
    require(
        acceptance is None or isinstance(acceptance, Verifier),
        f"acceptance is {acceptance!r}. Give a verifier such as RejectionSampling(), or None for the default.",
    )
    sources = [("acceptance", acceptance), *((type(config).__name__, config.verifier()) for config in configs)]
    requested = [(name, verifier) for name, verifier in sources if verifier is not None]
    if not requested:
        return None
    _, first = requested[0]
    require(
        all(verifier == first for _, verifier in requested),
        f"{' and '.join(name for name, _ in requested)} ask for different verifiers, and an LLM has only one. "
        "Set it in one place.",
    )
    return first


def _draft_limit(configs: Sequence[DecodingConfig]) -> Callable[[int], int] | None:
    """Returns the function that gives the max draft tokens for a batch size, or None if no config sets a limit.

    None saves memory: an engine that may pause speculation buffers hidden states in the KV cache.
    """
    if not any(config.max_concurrency or config.draft_len_schedule for config in configs):
        return None
    return lambda batch_size: min(config.draft_limit(batch_size) for config in configs)
