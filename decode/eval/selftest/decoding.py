"""Decodes a random model: plain and with drafts, and on CUDA with and without graphs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from decode.core.sampling_params import SamplingParams
from decode.core.tree import TreeShape
from decode.drafters.base import Drafter
from decode.drafters.head.drafter import HeadDrafter
from decode.drafters.user_provided import UserProvidedDecodingConfig
from decode.engine.config import EngineConfig
from decode.engine.cuda_graphs import CudaGraphConfig
from decode.engine.engine import Engine
from decode.eval.bench.headstart_backend import HeadstartBackend
from decode.kv_cache.cache import KvCacheConfig
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loader import load_target
from decode.model.target import Target
from heads import build_head
from heads.models.eagle3 import Eagle3Config
from heads.weights import dtype_name

# How far a token's logit may lie below the best, in their spread. A token taken by mistake lies about 4 below.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.5}


class RandomSource(ModelCheckpoint):
    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters)
        with TemporaryDirectory() as folder:
            config.save_pretrained(Path(folder))
            super().__init__(folder, dtype_name(dtype), devices=[device], tokenizer=tokenizer)
        self.name = "The random model"

    def load_model(self, **options: Any) -> Any:
        with self.must_fit(), self.device:
            model = AutoModelForCausalLM.from_config(self.config, dtype=self.dtype, **options)
        for weight in model.requires_grad_(False).parameters():
            weight.copy_(weight.bfloat16())  # as in a checkpoint
        return model.eval()


def load_random_target(config: Any, dtype: torch.dtype, device: torch.device) -> Target:
    return load_target(RandomSource(config, dtype, device))


def check_decoding(target: Target, tokens: int) -> Iterator[dict[str, Any]]:
    """An untrained head shows what a step costs. A draft that is known to be right tests accepting and committing."""
    spec, on_cuda = target.source.spec, target.device.type == "cuda"
    prompt, params = torch.randint(spec.vocab_size, (2 * tokens,)).tolist(), SamplingParams(tokens, ignore_eos=True)
    shape = TreeShape() if on_cuda else TreeShape(3, 4, 7)
    drafters = {
        "plain": Drafter(),
        f"EAGLE-3, {shape.tokens} tokens": HeadDrafter(
            build_head(Eagle3Config(draft_vocab_size=spec.vocab_size // 4), spec), shape
        ),
        "a right draft": UserProvidedDecodingConfig(max_draft_len=tokens).build(spec),
    }
    known: list[int] = []
    for name, drafter in drafters.items():
        for graphs in (False, True) if on_cuda else (False,):
            cache = KvCacheConfig(enable_block_reuse=False)
            engine = Engine(
                target,
                drafter,
                EngineConfig(
                    kv_cache=cache,
                    max_batch_size=1,
                    max_seq_len=3 * tokens,
                    cuda_graphs=CudaGraphConfig() if graphs else None,
                ),
            )
            ours = HeadstartBackend(name, engine, by_stage=False)
            for _ in range(1 + on_cuda):  # the first builds kernels and captures graphs, and may flip a near-tie
                ours.forget_steps()
                draft = known[: tokens // 2] if drafter.max_request_draft_tokens else None
                (reply,) = ours.generate([prompt], replace(params, draft_tokens=draft))
                assert reply.tokens
                known = reply.tokens
            assert reply.acceptance
            gap, failure = _worst_gap(target, prompt, known), None
            if graphs and not (engine.graphs and engine.graphs.replays):
                failure = "no graph was replayed"
            elif draft and reply.acceptance.length == 1:
                failure = "no draft was accepted"
            yield {
                "name": name,
                "graphs": graphs,
                "step_seconds": ours.step_seconds,
                "acceptance_length": reply.acceptance.length,
                "error": gap,
                "passed": gap <= TOLERANCES[target.dtype] and not failure,
            } | ({"failure": failure} if failure else {})


def _worst_gap(target: Target, prompt: list[int], reply: list[int]) -> float:
    """By the model's own layers, with no cache. A random model has near-ties, so equal text would ask too much."""
    text = torch.tensor(prompt + reply, device=target.device)
    states = target.read(text, [len(text)], [target.num_layers])[target.num_layers]
    logits = target.logits(states[len(prompt) - 1 : -1]).float()
    gaps = logits.amax(1) - logits.gather(1, text[len(prompt) :, None])[:, 0]
    return (gaps / logits.std(1)).nan_to_num(9).max().item()
