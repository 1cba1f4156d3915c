"""Finds the stored releases, and uses their files in the same way when they are written and when they are tested.

The stored files name each other by relative paths, so these functions run inside a copy of a release's folder.
"""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import MagicMock, patch

import trainer
from decode import LLM, SamplingParams

FOLDER = Path(__file__).resolve().parent
RELEASES = sorted(path.parent.name for path in FOLDER.glob("*/recorded.json"))
TARGET = "target"
HEAD_KINDS = ("eagle", "eagle3", "medusa", "hydra", "mtp", "dflash", "dspark")
RUNS = ("comparison_run", "quickstart_run")
EXPORTS = (("eagle3", "vllm"), ("eagle3", "speculators"), ("dflash", "vllm"))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def head_path(kind):
    return f"comparison_run/heads/{kind}"


def export_path(kind, format_name):
    return f"exported/{kind}_{format_name}"


def load_llm(speculative_config):
    """Loads the target in float64 with a fixed draft size, so that every CPU gives the same result."""
    return LLM(TARGET, speculative_config=speculative_config, adaptive_draft=False, dtype="float64")


def generate(speculative_config, prompts):
    """Returns the greedy replies to some prompts, and their mean acceptance length."""
    with load_llm(speculative_config) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=24))
    lengths = [result.avg_decoded_tokens_per_iter for result in results]
    return {
        "texts": [result.outputs[0].text for result in results],
        "token_ids": [result.outputs[0].token_ids for result in results],
        "acceptance_length": sum(lengths) / len(lengths),
    }


def read_metrics(run):
    """Returns the `[step, values]` pairs in a run's metrics.jsonl."""
    return read_json_lines(Path(run, "metrics.jsonl"))


def losses_after(run, stopped_step):
    """Returns the training losses that a run logged after a step, keyed by step and name."""
    return {
        f"{step} {name}": value
        for step, values in read_metrics(run)
        for name, value in values.items()
        if step > stopped_step and name.endswith("train/loss")
    }


@contextmanager
def recording_wandb():
    """Replaces the W&B run, which is slow to start. On exit, the yielded set holds every name that was logged."""
    names = set()
    run = MagicMock(summary={})
    run.__enter__.return_value = run
    with patch("wandb.init", return_value=run):
        yield names
    names.update(run.summary)
    for call in run.log.call_args_list:
        names.update(call.args[0])


def resume(run, command):
    """Resumes a run with the recipe and overrides that started it, and returns the names that it logged to W&B."""
    with recording_wandb() as names:
        trainer.fit(command["recipe"], run, command["overrides"], resume=True)
    return names
