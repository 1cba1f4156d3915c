"""Writes the folder of small files that holds one release's promises. Never edit or regenerate an existing folder.

To add a release, check it out, and run this from the root of that checkout:

    PYTHONPATH=.:kernels python -m tests.compat.write_release

Commit the new folder, which is named after the commit. The tests find it by themselves. If the release has new request
fields, documented members or JSON outputs, add them to surface.py first.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import chdir, suppress
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import trainer
from decode import HeadDecodingConfig, RESTDecodingConfig
from tests.compat import internals, releases, surface

CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
# Each override hides a later change to that key in the shipped recipes, so there are as few as size and time allow.
SMALL_RUN = {
    "target.model": releases.TARGET,
    "target.dtype": "float32",
    "head.draft_vocab_size": 64,
    "data.max_length": 192,
    "data.max_reply_tokens": 24,
    "train.batch_tokens": 192,
    "validation.prompts": 4,
    "validation.max_tokens": 12,
    "validation.timed_prompts": 1,
}
COMMANDS = {
    # The target generates this run's prompts.
    "comparison_run": {
        "recipe": "compare_smollm135m.yaml",
        "overrides": SMALL_RUN
        | {"data.chats": 28, "data.max_prompt_tokens": 4, "train.epochs": 10, "heads.dspark.head.markov_rank": 8},
    },
    # This run reads its prompts from a user's file.
    "quickstart_run": {
        "recipe": "eagle3_smollm135m.yaml",
        "overrides": SMALL_RUN | {"data.path": "chats.jsonl", "train.batch_tokens": 96, "data.max_length": 96},
    },
}
# The shipped recipes validate five times, so a run that stops after the fourth has good heads and a fifth to go.
VALIDATIONS_BEFORE_STOP = 4


def released_commit():
    """Returns the commit of the checkout in the working folder, after checking that its code is what runs."""
    checkout = Path.cwd().resolve()
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in ("decode", "trainer", "heads", "spec_kernels", "spec_common", "recipes"):
            assert Path(module.__file__).resolve().is_relative_to(checkout), f"{name} came from {module.__file__}."
    changes = subprocess.check_output(["git", "status", "--porcelain", "--untracked-files=no"], text=True)
    assert not changes, f"The checkout has uncommitted changes:\n{changes}"
    return subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()


def write_json(path, value):
    Path(path).write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def write_json_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_target():
    """Writes a random Llama whose tokens are the printable ASCII characters."""
    characters = [chr(code) for code in range(ord("!"), ord("~") + 1)]
    pieces = ["<s>", "</s>", *characters, "Ġ", "Ċ"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(releases.TARGET)

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(pieces),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=6,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.05,
        bos_token_id=0,
        eos_token_id=1,
    )
    model = LlamaForCausalLM(config)
    # With large embeddings the next token mostly follows from the last, which a head learns in a few steps.
    model.get_input_embeddings().weight.data *= 4
    model.get_output_embeddings().weight.data *= 20
    model.to(torch.bfloat16).save_pretrained(releases.TARGET)


def write_chats():
    words = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "owl", "pig", "ram", "yak"]
    prompts = [f"{word}{mark}" for word in words for mark in "?!"]
    write_json_lines("chats.jsonl", [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts])


def validations_so_far(run):
    with suppress(FileNotFoundError, json.JSONDecodeError):
        metrics = releases.read_metrics(run)
        return len({step for step, values in metrics if any("val/" in name for name in values)})
    return 0


def write_stopped_run(run):
    """Starts a run, and sends this process SIGTERM partway through it, as a cluster's scheduler would."""
    ended = threading.Event()

    def stop_partway():
        while not ended.wait(0.001):
            if validations_so_far(run) >= VALIDATIONS_BEFORE_STOP:
                os.kill(os.getpid(), signal.SIGTERM)
                return

    threading.Thread(target=stop_partway).start()
    try:
        with suppress(SystemExit), releases.recording_wandb():
            trainer.fit(COMMANDS[run]["recipe"], run, COMMANDS[run]["overrides"])
    finally:
        ended.set()
    assert not Path(run, "results.json").exists(), f"{run} finished before it was stopped."
    return COMMANDS[run] | {"stopped_step": releases.read_metrics(run)[-1][0]}


def write_drafters():
    """Writes the datastore, the tuned head and the exports, and returns what the release generates with each."""
    prompts = [f"<s>u:{word}</s><s>a:" for word in ("Hi", "Why?", "2+2")] + ["Once", "A comet is", "def f("]
    plain = releases.generate(None, prompts)
    configs = {kind: HeadDecodingConfig(speculative_model=releases.head_path(kind)) for kind in releases.HEAD_KINDS}

    write_json_lines("corpus.jsonl", [{"text": text} for text in plain["texts"]])
    model = ["--model", releases.TARGET]
    internals.run_command("decode", "datastore", *model, "--corpus", "corpus.jsonl", "--output", "datastore")
    configs["datastore"] = RESTDecodingConfig(datastore="datastore")

    shutil.copytree(releases.head_path("eagle3"), "tuned_head")
    questions = ["--questions", "comparison_run/validation.jsonl", "--max-tokens", 24, "--batch-sizes", 1]
    internals.run_command("decode", "tune", *model, "--dtype", "float64", "--drafter", "tuned_head", *questions)
    configs["tuned_head"] = HeadDecodingConfig(speculative_model="tuned_head")

    for kind, format_name in releases.EXPORTS:
        folder = releases.export_path(kind, format_name)
        internals.run_command("trainer", "export", releases.head_path(kind), "--to", folder, "--format", format_name)

    lengths = {name: releases.generate(config, prompts)["acceptance_length"] for name, config in configs.items()}
    assert lengths["tuned_head"] != lengths["eagle3"], "The tuned tree drafts like the validated one. Run this again."
    return {"prompts": prompts, "texts": plain["texts"], "token_ids": plain["token_ids"], "acceptance_lengths": lengths}


def check_no_local_paths(folder, local_paths):
    for path in folder.rglob("*"):
        for local in local_paths:
            assert path.is_dir() or os.fsencode(local) not in path.read_bytes(), f"{path} contains {local}."


def main():
    torch.set_num_threads(1)
    destination = releases.FOLDER / released_commit()
    assert not destination.exists(), f"{destination} exists already."

    with tempfile.TemporaryDirectory() as temporary:
        stored = Path(temporary, "stored")
        stored.mkdir()
        with chdir(stored):
            write_target()
            write_chats()
            runs = {run: write_stopped_run(run) for run in releases.RUNS}
            recorded = write_drafters() | {"runs": runs}

        with chdir(shutil.copytree(stored, Path(temporary, "resumed"))):
            wandb_names = {run: releases.resume(run, runs[run]) for run in runs}
            for run, record in runs.items():
                record["resumed_losses"] = releases.losses_after(run, record["stopped_step"])
            write_json(stored / "surface.json", surface.collect(wandb_names))
        write_json(stored / "required_arguments.json", surface.required_arguments())
        write_json(stored / "recorded.json", recorded)

        released_commit()  # More modules have been imported since the first check.
        check_no_local_paths(stored, [temporary, Path.cwd(), releases.FOLDER, sys.prefix])
        shutil.copytree(stored, destination)


if __name__ == "__main__":
    main()
