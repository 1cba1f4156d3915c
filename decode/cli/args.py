"""Every flag of `python -m decode`. This imports only the standard library, so that --help answers at once."""

from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from decode.constants import (
    DRAFTERS,
    DRAIN_SECONDS,
    DTYPES,
    KEY_VARIABLE,
    MAX_BODY_BYTES,
    MAX_QUEUE,
    QUESTIONS,
    TRANSFORMERS_MODES,
    WEIGHTS,
)

Add = Callable[..., Any]  # a parser's `add_argument`

PLOT_FORMATS = (".png", ".svg", ".pdf")
MAX_LOGPROB_TOKENS = 2**15
DEFAULT = " (default: %(default)s)"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m decode", description="Decode faster by drafting.")
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for name, meaning, groups in (
        ("generate", "answer one prompt", (_generate, _model, _drafter, _tree, _sampling, _acceptance)),
        ("bench", "time drafters against plain decoding", (_model, _bench, _tree, _sampling)),
        ("serve", "answer OpenAI's API over HTTP", (_model, _drafter, _tree, _acceptance, _serve)),
        ("tune", "find a head's fastest trees on this device", (_model, _tune, _questions, _sampling)),
        ("doctor", "say why a head is slow", (_model, _doctor, _questions, _sampling)),
        ("selftest", "check and time the kernels and the engine on this device", (_selftest,)),
        ("datastore", "build a datastore to draft from, out of text or chats", (_datastore,)),
    ):
        command = commands.add_parser(name, help=meaning, description=f"{meaning[0].upper()}{meaning[1:]}.")
        command.set_defaults(stop=None, fixed_draft=False)
        for group in groups:
            group(command.add_argument)
    return parser


def _model(add: Add) -> None:
    add("--model", required=True, help="the target: a Hub name or a folder")
    add("--adapter", help="a LoRA adapter for the target: a Hub name or a folder")
    add("--gpus", type=int, default=1, help=f"spread the target's layers over this many GPUs{DEFAULT}")
    add("--dtype", default="auto", choices=DTYPES, help="auto is float32 on a CPU and half precision on a GPU")
    add("--weights", choices=WEIGHTS, help="on a CPU, round the target's weights to this; it can change the text")


def _drafter(add: Add) -> None:
    add("--drafter", help=DRAFTERS)
    add("--fixed-draft", action="store_true", help="always draft the whole tree, even where a smaller one is faster")


def _tree(add: Add) -> None:
    add("--draft-depth", type=int, help="the longest draft; alone, it makes a head draft a chain")
    add("--draft-top-k", type=int, help="children of each node in a head's tree (default: as tuned or validated)")
    add("--draft-tokens", type=int, help="draft tokens verified in a step (default: as tuned or validated)")


def _sampling(add: Add) -> None:
    add("--max-tokens", type=int, default=256, help=f"the most tokens in a reply{DEFAULT}")
    add("--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--top-k", type=int, help="sample from the k likeliest tokens")
    add("--top-p", type=float, help="sample from the likeliest tokens that hold this share of probability")


def _acceptance(add: Add) -> None:
    add(
        "--acceptance",
        choices=("match", "rejection", "typical", "relaxed"),
        default="match",
        help=f"match keeps the target's text, up to rounding; typical and relaxed change it{DEFAULT}",
    )
    for flag, kind, meaning in (
        ("--posterior-threshold", float, "for typical: a draft this likely is always accepted (default: 0.09)"),
        ("--posterior-alpha", float, "for typical: so is one as likely as this times exp(-entropy) (default: 0.3)"),
        ("--relaxed-topk", int, "for relaxed: a draft must be among so many likeliest tokens (default: 1)"),
        ("--relaxed-delta", float, "for relaxed: and within this of the highest probability (default: 0.0)"),
        ("--begin-thinking-phase-token", int, "for relaxed: the token from which it applies (default: 128798)"),
        ("--end-thinking-phase-token", int, "for relaxed: the token at which it ends (default: 128799)"),
    ):
        add(flag, type=kind, metavar="N", help=meaning)


def _questions(add: Add, limit: int | None = 16) -> None:
    add(
        "--questions", type=Path, default=QUESTIONS, help="prompts like yours: a file, folder or glob (default: our 16)"
    )
    add(
        "--limit",
        type=int,
        default=limit,
        help=f"take this many, evenly from their categories (default: {limit or 'all'})",
    )
    add("--seed", type=int, default=0, help=f"the seed of every sampled reply{DEFAULT}")


def _generate(add: Add) -> None:
    add("prompt", help="the user's message")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--seed", type=int, help="repeats a reply, but in half precision rounding can change it (default: random)")
    add("--stop", action="append", help="end the reply at this text; may be repeated")
    add("--color", action="store_true", help="show in green the tokens that were drafted")


def _bench(add: Add) -> None:
    add("--drafter", action="append", default=[], help=f"{DRAFTERS}; may be repeated")
    _questions(add, limit=None)
    add("--batch-size", type=int, default=1, help=f"prompts that are answered together{DEFAULT}")
    add("--adaptive-draft", action="store_true", help="shrink drafts where that is faster, as generate and serve do")
    add(
        "--transformers",
        action="append",
        nargs="?",
        const="plain",
        default=[],
        metavar="MODE",
        help=f"also time transformers' generate: {TRANSFORMERS_MODES}; may be repeated",
    )
    add(
        "--server",
        action="append",
        default=[],
        metavar="NAME=URL",
        help="also time this OpenAI-compatible server of the model, with the key in OPENAI_API_KEY; may be repeated",
    )
    add("--json", type=Path, help="also write the results to this file")
    add("--plot", type=Path, help=f"also draw them in this file: {', '.join(PLOT_FORMATS)}")
    add("--wandb", metavar="PROJECT", help="also log them to this W&B project")


def _serve(add: Add) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine alone)")
    add("--port", type=int, default=8000, help=f"0 takes any free one{DEFAULT}")
    add("--api-key", help=f"clients must send it; {KEY_VARIABLE} keeps it out of the list of processes")
    add("--served-model-name", help="the model's name in the API (default: --model)")
    add("--max-batch-size", type=int, default=32, help=f"replies that are decoded together{DEFAULT}")
    add("--max-seq-len", type=int, help="the most tokens in a prompt and its reply (default: the model's)")
    add("--kv-cache-tokens", type=int, help="the most tokens in the KV cache (default: what fits)")
    add("--kv-cache-fraction", type=float, default=0.9, help=f"the most of the free memory that it takes{DEFAULT}")
    add("--max-body-bytes", type=int, default=MAX_BODY_BYTES, help=f"a larger request gets a 413{DEFAULT}")
    add(
        "--max-queue",
        type=int,
        default=MAX_QUEUE,
        help=f"replies that may wait beyond a full batch; more get a 429{DEFAULT}",
    )
    add(
        "--max-logprob-tokens",
        type=int,
        default=MAX_LOGPROB_TOKENS,
        help=f"the most that prompts x n x max_tokens may be in a request for several replies' logprobs{DEFAULT}",
    )
    add("--drain-seconds", type=float, default=DRAIN_SECONDS, help=f"how long replies may go on after SIGTERM{DEFAULT}")


def _tune(add: Add) -> None:
    add("--drafter", required=True, help="a head's folder, in which the result is saved")
    add(
        "--batch-sizes",
        type=int,
        nargs="+",
        default=[1, 4, 16, 32],
        metavar="N",
        help="to find a tree for (default: 1 4 16 32)",
    )


def _doctor(add: Add) -> None:
    add("--drafter", required=True, help="a head in any format: a folder, a Hub name, or mtp for the target's own")
    add("--json", type=Path, help="also write the figures and findings to this file")


def _selftest(add: Add) -> None:
    add(
        "--shapes",
        choices=("8b", "135m", "tiny"),
        help="the model to take sizes from (default: 8b on a GPU that holds it, tiny if TRITON_INTERPRET=1, else 135m)",
    )
    add("--json", type=Path, default=Path("selftest.json"), help=f"where to write the report{DEFAULT}")


def _datastore(add: Add) -> None:
    add("--model", required=True, help="the target, of which only the tokenizer is read: a Hub name or a folder")
    add("--corpus", type=Path, nargs="+", required=True, metavar="FILE", help="texts or chats: files, folders or globs")
    add("--output", type=Path, required=True, metavar="DIR", help="the folder to write, which --drafter then takes")
