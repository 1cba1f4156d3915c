"""Checks decoding on a random model: with and without drafts, and on CUDA with and without graphs."""

from collections.abc import Callable, Iterator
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
from decode.model.loading.loader import load_target
from decode.model.target import Target
from heads import build_head
from heads.models.eagle3 import Eagle3Config
from heads.weights import dtype_name

# A generated token's logit may be this many standard deviations below the best. A wrong token is about 4 below.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.2, torch.bfloat16: 0.5}
NAN_GAP = 9  # NaN logits count as this gap, which fails every tolerance.


class RandomCheckpoint(ModelCheckpoint):
    """Acts as a checkpoint with the given config, random weights and an ASCII tokenizer."""

    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        ascii_tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=ascii_tokenizer)
        with TemporaryDirectory() as folder:
            config.save_pretrained(Path(folder))
            super().__init__(folder, dtype_name(dtype), devices=[device], tokenizer=tokenizer)
        self.name = "The random model"

    def load_model(
        self, convert: Callable[[Any], None] | None = None, keep_quantized: bool = False, **options: Any
    ) -> Any:
        with self.explaining_out_of_memory(), self.device:
            model = AutoModelForCausalLM.from_config(self.config, dtype=self.dtype, **options)
        for weight in model.requires_grad_(False).parameters():
            weight.copy_(weight.bfloat16())  # A real checkpoint's weights are bf16 values too.
        if convert:
            convert(model)
        return model.eval()


def load_random_target(config: Any, dtype: torch.dtype, device: torch.device) -> Target:
    return load_target(RandomCheckpoint(config, dtype, device))


def check_decoding(target: Target, num_tokens: int) -> Iterator[dict[str, Any]]:
    """Generates `num_tokens` with each drafter, and yields a row of the report for each run.

    An untrained head shows what a decode step costs. A draft taken from the previous reply is known to be correct, so
    it tests accepting and committing.
    """
    spec = target.source.spec
    on_cuda = target.device.type == "cuda"
    prompt = torch.randint(spec.vocab_size, (2 * num_tokens,)).tolist()
    params = SamplingParams(num_tokens, ignore_eos=True)
    shape = TreeShape() if on_cuda else TreeShape(3, 4, 7)
    head = build_head(Eagle3Config(draft_vocab_size=spec.vocab_size // 4), spec)
    drafters = {
        "plain": Drafter(),
        f"EAGLE-3, {shape.tokens} tokens": HeadDrafter(head, shape),
        "a right draft": UserProvidedDecodingConfig(max_draft_len=num_tokens).build(spec),
    }
    graph_modes = (False, True) if on_cuda else (False,)
    # In half precision each engine may decide a near-tie differently, so a second run drafts from the first.
    num_runs = 2 if on_cuda else 1
    last_reply: list[int] = []
    for name, drafter in drafters.items():
        for use_graphs in graph_modes:
            config = EngineConfig(
                kv_cache=KvCacheConfig(enable_block_reuse=False),
                max_batch_size=1,
                max_seq_len=3 * num_tokens,
                cuda_graphs=CudaGraphConfig() if use_graphs else None,
            )
            engine = Engine(target, drafter, config)
            backend = HeadstartBackend(name, engine, by_stage=False)
            for _ in range(num_runs):
                backend.reset_step_timings()
                draft = last_reply[: num_tokens // 2] if drafter.max_request_draft_tokens else None
                (reply,) = backend.generate([prompt], replace(params, draft_tokens=draft))
                assert reply.tokens
                last_reply = reply.tokens
            assert reply.acceptance
            gap = max_logit_gap(target, prompt, last_reply)
            row = {
                "name": name,
                "graphs": use_graphs,
                "step_seconds": backend.step_seconds,
                "acceptance_length": reply.acceptance.length,
                "error": gap,
                "passed": gap <= TOLERANCES[target.dtype],
            }
            if use_graphs and not (engine.graphs and engine.graphs.replays):
                row |= {"passed": False, "failure": "no graph was replayed"}
            elif draft and reply.acceptance.length == 1:
                row |= {"passed": False, "failure": "no draft was accepted"}
            yield row


def max_logit_gap(target: Target, prompt: list[int], reply: list[int]) -> float:
    """Returns how many standard deviations the reply's worst token is below its position's best logit.

    The logits come from the model's own layers, with no KV cache. A random model has near-ties, so requiring the same
    tokens would be too strict.
    """
    token_ids = torch.tensor(prompt + reply, device=target.device)
    hidden_states = target.read(token_ids, [len(token_ids)], [target.num_layers])[target.num_layers]
    logits = target.logits(hidden_states[len(prompt) - 1 : -1]).float()
    gaps = logits.amax(1) - logits.gather(1, token_ids[len(prompt) :, None])[:, 0]
    return (gaps / logits.std(1)).nan_to_num(NAN_GAP).max().item()
