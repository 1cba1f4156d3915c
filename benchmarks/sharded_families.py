"""Splits a tiny random model of every family that has a plan between two CPU ranks, and compares it with the whole one.

    python -m benchmarks.sharded_families [FAMILY ...]

A family is `equal` if both ranks get the whole model's logits. It is `refused` if `ModelCheckpoint` raises an error
that names it, and `not built` if transformers cannot run it at these sizes. The exit status is 1 if any family
`differs` or `crashes`.
"""

import argparse
import logging
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

from benchmarks.families import CAUSAL, FAULTS, MAX_WEIGHTS, PROMPT, VISION_LANGUAGE
from benchmarks.ranks import run_on_ranks
from benchmarks.tiny_configs import tiny_config
from decode import InputError
from decode.model.checkpoint import ModelCheckpoint
from decode.model.sharding.shard import Shard
from spec_common.errors import first_line
from tests.support import tiny

TOLERANCE = 1e-3  # as a share of the logits' standard deviation


@torch.no_grad()
def sort_family(family: str, folder: Path, mesh: DeviceMesh) -> tuple[str, str]:
    """Returns the outcome and its reason. Every rank builds the same weights."""
    tokens = torch.tensor([PROMPT])
    try:
        config = tiny_config(family)
        text_config = config.get_text_config()
        if not text_config.base_model_tp_plan and not text_config.base_model_ep_plan:
            return "no plan", ""
        config.save_pretrained(folder)
        source = ModelCheckpoint(folder, devices=[torch.device("cpu")], tokenizer=tiny.tokenizer())
        with torch.device("meta"):
            if source.build_model().num_parameters() > MAX_WEIGHTS:
                return "not built", "It is still too large."
        torch.manual_seed(0)
        model = source.build_model()
        for weight in model.parameters():  # Biases start at zero and norms at one, which would hide a wrong cut.
            weight += (0.2 if weight.ndim == 1 else 0.05) * torch.randn_like(weight)
        model.set_attn_implementation("eager")
        expected = model(input_ids=tokens, use_cache=False).logits
    except InputError:
        return "not decoded", ""
    except Exception as error:
        return "not built", first_line(error)

    try:
        plan = source.plan_shards(mesh.size())
    except InputError as error:
        return "refused", str(error).partition("ranks: ")[2]
    shard = Shard(plan, mesh)
    try:
        shard.keep_parts(model)
        shard.connect(model)
        found = model(input_ids=tokens, use_cache=False).logits
    except Exception as error:
        return "crashes", first_line(error)
    gap = shard.all_reduce((found - expected).std() / expected.std())
    if not gap <= TOLERANCE:
        return "differs", f"by {gap:.1%}"
    return "equal", f"{plan.whole_share:.0%} stays whole. {plan.explain_whole_blocks()}"


def sort_families(mesh: DeviceMesh, families: list[str]) -> None:
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts: Counter[str] = Counter()
    for family in families:
        with TemporaryDirectory() as folder:
            outcome, reason = sort_family(family, Path(folder), mesh)
        counts[outcome] += 1
        if dist.get_rank() == 0 and outcome not in ("no plan", "not decoded"):
            print(f"{family:28}{outcome:11}{reason}", flush=True)
    if dist.get_rank() == 0:
        print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
        raise SystemExit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted({*CAUSAL, *VISION_LANGUAGE}))
    run_on_ranks(2, sort_families, parser.parse_args().families)
