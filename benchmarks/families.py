"""Builds a tiny random model of every causal and vision-language family in transformers, and sorts the families.

    python -m benchmarks.families [FAMILY ...] [--json FILE]

A family is `equal` if plain and speculative decoding both give transformers' own greedy text and logprobs, on a prompt
longer than any of its windows. It is `limited` if that holds within a shorter context, beyond which prompts are
refused. It is `refused` if loading raises an error that names it, and `not built` if transformers itself cannot build
it at these sizes. The exit status is 1 if any family `differs` or `crashes`.
"""

import argparse
import json
import logging
import resource
import sys
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.tiny_configs import WINDOW, tiny_config
from decode import InputError, KvCacheConfig, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from spec_common.errors import first_line
from tests.support import tiny

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
VISION_LANGUAGE = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
PROMPT = list(range(10, 10 + 2 * WINDOW + 3))
NEW_TOKENS = 12
LOGPROB_TOLERANCE = 2e-3  # A random model may repeat one token, whatever its context.
MAX_WEIGHTS = 200_000_000
MAX_BYTES = 6 * 2**30
FAULTS = ("differs", "crashes")


def save_model(family: str, folder: Path) -> Any:
    """Saves the config first, since that is enough for most refusals."""
    tiny.tokenizer().save_pretrained(folder)
    config = tiny_config(family)
    config.save_pretrained(folder)
    auto_class: Any = transformers.AutoModelForCausalLM
    if family in VISION_LANGUAGE:
        auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        num_weights = auto_class.from_config(config).num_parameters()
    if num_weights > MAX_WEIGHTS:
        raise MemoryError(f"it still has {num_weights:,} weights")
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
    tiny.vary_norms(model)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def greedy_reply(model: Any, prompt: list[int]) -> tuple[list[int], list[float]]:
    """Returns tokens and their logprobs. It runs the whole text for each token, so it depends on no cache."""
    tokens: list[int] = []
    logprobs = []
    for _ in range(NEW_TOKENS):
        logits = model(input_ids=torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
        tokens.append(int(logits.argmax()))
        logprobs.append(float(logits.log_softmax(0).max()))
    return tokens, logprobs


def sort_family(family: str, folder: Path) -> tuple[str, str]:
    """Returns the outcome and its reason, or raises the error that loading or decoding gives."""
    try:
        model = save_model(family, folder)
    except Exception as error:
        try:
            ModelCheckpoint(folder)
        except InputError as refusal:
            if "cannot be decoded here" in str(refusal) or "not a causal language model" in str(refusal):
                raise  # The config alone is enough for that.
        return "not built", f"{type(error).__name__}: {' '.join(str(error).split())}"
    target = load_target(ModelCheckpoint(folder, "float32", devices=[torch.device("cpu")]))
    prompt = PROMPT[: target.max_positions - NEW_TOKENS]
    tokens, logprobs = greedy_reply(model, prompt)

    params = SamplingParams(NEW_TOKENS, ignore_eos=True, logprobs=1)
    options = {"max_batch_size": 1, "max_num_tokens": 16, "kv_cache": KvCacheConfig(tokens_per_block=4)}
    (plain,) = tiny.decode(target, None, [prompt], params, **options)
    oracle = tiny.Oracle([plain], decoys=True)
    (drafted,) = tiny.decode(target, oracle, [prompt], params, adaptive_draft=False, **options)
    for where, request in (("in plain decoding", plain), ("with a tree", drafted)):
        if request.reply != tokens:
            return "differs", where
        found = [entries[token].logprob for token, entries in zip(tokens, request.logprobs, strict=True)]
        gap = max(abs(ours - own) for ours, own in zip(found, logprobs, strict=True))
        if gap > LOGPROB_TOLERANCE:
            return "differs", f"{where}, by {gap:.3f} in a logprob"
    return ("equal", "") if prompt == PROMPT else ("limited", "Its context is limited to one window or chunk.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=sorted({*CAUSAL, *VISION_LANGUAGE}))
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))  # in case a size was not made small

    results = {}
    for family in args.families:
        with TemporaryDirectory() as folder:
            try:
                outcome, reason = sort_family(family, Path(folder))
            except InputError as error:
                outcome, reason = "refused", str(error).replace(folder, family)
            except Exception as error:
                outcome, reason = "crashes", f"{type(error).__name__}: {first_line(error)}"
        results[family] = {"outcome": outcome, "reason": reason}
        print(f"{family:28} {outcome:10} {reason}", flush=True)
    counts = Counter(result["outcome"] for result in results.values())
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    if args.json:
        args.json.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(any(counts[fault] for fault in FAULTS))


if __name__ == "__main__":
    main()
