"""Defines every flag of the runtime's commands. It imports no library, so that --help answers at once."""

from argparse import ArgumentParser, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import Any

from decode.constants import (
    DRAFTERS,
    DRAIN_SECONDS,
    DTYPES,
    KEY_VARIABLE,
    KV_CACHE_DTYPES,
    KV_CACHE_FRACTION,
    LOG_LEVELS,
    MAX_BODY_BYTES,
    MAX_LOGPROB_TOKENS,
    MAX_QUEUE,
    MAX_RECORD_BYTES,
    QUESTIONS,
    RESPONSE_TEMPLATES,
    SELFTEST_MINUTES,
    SELFTEST_STAGES,
    SHARED_KV_CACHE_FRACTION,
    TRANSFORMERS_MODES,
    WEIGHTS,
)

AddArgument = Callable[..., Any]

PLOT_FORMATS = (".png", ".svg", ".pdf")
DEFAULT = " (default: %(default)s)"


def build_parser() -> ArgumentParser:
    """Builds the parser of `python -m decode`."""
    parser = ArgumentParser(prog="python -m decode", description="Generate text faster with speculative decoding.")
    add_commands(parser.add_subparsers(required=True, dest="command", metavar="COMMAND"))
    return parser


def add_commands(commands: _SubParsersAction) -> None:
    """Adds a subparser for each command, with the groups of flags that it takes."""
    decoding_groups = _model_flags, _tensor_parallel_flag, _drafter_flags, _tree_flags
    for name, summary, groups in (
        (
            "generate",
            "generate a reply to one prompt",
            (_generate_flags, *decoding_groups, _sampling_flags, _acceptance_flags),
        ),
        (
            "bench",
            "time drafters against plain decoding",
            (_model_flags, _tensor_parallel_flag, _bench_flags, _tree_flags, _sampling_flags),
        ),
        (
            "eval",
            "measure drafters' acceptance lengths, with no timing",
            (_model_flags, _tensor_parallel_flag, _eval_flags, _tree_flags, _sampling_flags),
        ),
        (
            "serve",
            "serve an OpenAI-compatible API over HTTP",
            (*decoding_groups, _acceptance_flags, _serve_flags, _learning_flags),
        ),
        (
            "tune",
            "find a head's fastest trees on this device",
            (_model_flags, _tune_flags, _questions_flags, _sampling_flags),
        ),
        ("doctor", "diagnose why a head is slow", (_model_flags, _doctor_flags, _questions_flags, _sampling_flags)),
        ("selftest", "check and time the kernels and the engine on this device", (_selftest_flags,)),
        ("datastore", "build a datastore to draft from, using text or chats", (_datastore_flags, _template_flags)),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        command.set_defaults(stop=None, fixed_draft=False)
        for add_flags in groups:
            add_flags(command.add_argument)


def reject_unknown_arguments(parser: ArgumentParser, unknown: list[str]) -> None:
    """Exits as `parse_args` would, but escapes any control characters in the arguments that it quotes."""
    if unknown:
        from spec_common.console import printable  # It imports rich, which --help does not need.

        parser.error(printable(f"unrecognized arguments: {' '.join(unknown)}"))


def _model_flags(add: AddArgument) -> None:
    add("--model", required=True, help="the target: a Hub name or a folder")
    _revision_flag(add)
    add("--adapter", help="a LoRA adapter for the target: a Hub name or a folder")
    add("--gpus", type=int, default=1, help=f"spread the target's layers over this many GPUs{DEFAULT}")
    add("--dtype", default="auto", choices=DTYPES, help="auto is float32 on a CPU and half precision on a GPU")
    add("--weights", choices=WEIGHTS, help="on a CPU, round the target's weights to this; it can change the text")
    _template_flags(add)


def _tensor_parallel_flag(add: AddArgument) -> None:
    add(
        "--tensor-parallel-size",
        type=int,
        default=1,
        metavar="N",
        help=f"shard each of the target's layers over N processes, with a GPU for each if there are GPUs{DEFAULT}",
    )


def _revision_flag(add: AddArgument) -> None:
    add("--revision", help="the branch, tag or commit of a target on the Hub (default: main)")


def _template_flags(add: AddArgument) -> None:
    add("--chat-template", type=Path, metavar="FILE", help="a Jinja chat template to use in place of the model's")
    add("--chat-template-kwargs", metavar="JSON", help="the template's variables: '{\"enable_thinking\": false}'")


def _drafter_flags(add: AddArgument) -> None:
    add("--drafter", help=DRAFTERS)
    add("--fixed-draft", action="store_true", help="always draft the whole tree, even where a smaller one is faster")


def _tree_flags(add: AddArgument) -> None:
    add("--draft-depth", type=int, help="the maximum draft length; given alone, it makes a head draft a chain")
    add("--draft-top-k", type=int, help="children of each node in a head's tree (default: as tuned or validated)")
    add("--draft-tokens", type=int, help="draft tokens verified in a step (default: as tuned or validated)")


def _sampling_flags(add: AddArgument) -> None:
    add("--max-tokens", type=int, default=256, help=f"maximum number of tokens in a reply{DEFAULT}")
    add("--temperature", type=float, help="sample at this temperature (default: greedy)")
    add("--top-k", type=int, help="sample from the k likeliest tokens")
    add("--top-p", type=float, help="sample from the likeliest tokens whose probabilities add up to this")


def _acceptance_flags(add: AddArgument) -> None:
    add(
        "--acceptance",
        choices=("match", "rejection", "typical", "relaxed"),
        default="match",
        help=f"match keeps the target's text, up to rounding; typical and relaxed change it{DEFAULT}",
    )
    for flag, kind, summary in (
        (
            "--posterior-threshold",
            float,
            "for typical: always accept a draft token with this probability (default: 0.09)",
        ),
        ("--posterior-alpha", float, "for typical: also accept one with this times exp(-entropy) (default: 0.3)"),
        ("--relaxed-topk", int, "for relaxed: a draft token must be among the N likeliest (default: 1)"),
        ("--relaxed-delta", float, "for relaxed: it must also be within N of the top probability (default: 0.0)"),
        ("--begin-thinking-phase-token", int, "for relaxed: the token from which it applies (default: 128798)"),
        ("--end-thinking-phase-token", int, "for relaxed: the token at which it ends (default: 128799)"),
    ):
        add(flag, type=kind, metavar="N", help=summary)


def _questions_flags(add: AddArgument, default_limit: int | None = 16) -> None:
    add(
        "--questions",
        type=Path,
        default=QUESTIONS,
        help="prompts like yours: a file, folder or glob (default: 16 built-in prompts)",
    )
    add(
        "--limit",
        type=int,
        default=default_limit,
        help=f"use this many prompts, spread evenly over their categories (default: {default_limit or 'all'})",
    )
    add("--seed", type=int, default=0, help=f"the seed of every sampled reply{DEFAULT}")


def _generate_flags(add: AddArgument) -> None:
    add("prompt", help="the user's message")
    add("--raw", action="store_true", help="continue the prompt as it is, without the chat template")
    add("--seed", type=int, help="makes sampling repeatable, up to rounding in half precision (default: random)")
    add("--stop", action="append", help="end the reply at this text; may be repeated")
    add("--color", action="store_true", help="show in green the tokens that were drafted")


def _bench_flags(add: AddArgument) -> None:
    add("--drafter", action="append", default=[], help=f"{DRAFTERS}; may be repeated")
    _questions_flags(add, default_limit=None)
    add("--batch-size", type=int, default=1, help=f"prompts that are decoded together{DEFAULT}")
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


def _eval_flags(add: AddArgument) -> None:
    add("--drafter", action="append", required=True, help=f"{DRAFTERS}; may be repeated")
    _questions_flags(add, default_limit=None)
    add("--json", type=Path, help="also write the results to this file")


def _serve_flags(add: AddArgument) -> None:
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s, this machine only)")
    add("--port", type=int, default=8000, help=f"the port; 0 picks a free one{DEFAULT}")
    add("--api-key", help=f"the key that clients must send; set {KEY_VARIABLE} instead to hide it from `ps`")
    add("--served-model-name", help="the model's name in the API (default: --model)")
    add("--max-batch-size", type=int, default=32, help=f"replies that are decoded together{DEFAULT}")
    add("--max-seq-len", type=int, help="maximum tokens in a prompt and its reply (default: the model's)")
    add("--max-num-tokens", type=int, help="the token budget of one step (default: 288 on a CPU, 4096 on a GPU)")
    add("--no-cuda-graphs", action="store_true", help="on a GPU, start sooner and decode more slowly")
    add("--no-overlap", action="store_true", help="on a GPU, read each step's results before launching the next")
    add("--kv-cache-tokens", type=int, help="maximum tokens in the KV cache (default: what fits)")
    add(
        "--kv-cache-fraction",
        type=float,
        help=f"maximum share of free memory for the KV cache (default: {KV_CACHE_FRACTION}, or "
        f"{SHARED_KV_CACHE_FRACTION} on a GPU that --learn shares)",
    )
    add(
        "--kv-cache-dtype",
        choices=KV_CACHE_DTYPES,
        default="auto",
        help="fp8, or on a CPU bfloat16, makes the KV cache smaller; it can change the text",
    )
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
        help=f"the limit on prompts x n x max_tokens in a request for several replies' logprobs{DEFAULT}",
    )
    add("--drain-seconds", type=float, default=DRAIN_SECONDS, help=f"how long replies may go on after SIGTERM{DEFAULT}")
    add(
        "--response-template",
        metavar="NAME|FILE",
        help=f"how replies mark their reasoning and tool calls: {', '.join(RESPONSE_TEMPLATES)}, or a JSON file "
        "with a response template of transformers (default: found from the chat template)",
    )
    add("--log-level", choices=LOG_LEVELS, default="info", help=f"info logs each request, warning each error{DEFAULT}")


def _learning_flags(add: AddArgument) -> None:
    add("--record", metavar="DIR", help="keep finished requests as tokens, to train on; they hold users' text")
    add(
        "--max-record-bytes",
        type=int,
        help=f"the size of the recording, beyond which its oldest requests go (default: {MAX_RECORD_BYTES})",
    )
    add("--watch-head", metavar="PATH", help="load the head at this folder or link whenever another appears there")
    add("--learn", metavar="DIR", help="record, train a head on that in another process, and load each better one")
    add("--learn-recipe", metavar="RECIPE", help="the learner's recipe (default: that of `trainer learn`)")
    add(
        "--learn-gpu",
        type=int,
        metavar="INDEX",
        help="a GPU for the learner alone (default: it shares the device, and works only while the server idles)",
    )


def _tune_flags(add: AddArgument) -> None:
    add("--drafter", required=True, help="a head's folder, in which the result is saved")
    add(
        "--batch-sizes",
        type=int,
        nargs="+",
        default=[1, 4, 16, 32],
        metavar="N",
        help="the batch sizes to find a tree for (default: 1 4 16 32)",
    )


def _doctor_flags(add: AddArgument) -> None:
    add("--drafter", required=True, help="a head in any format: a folder, a Hub name, or mtp for the target's own")
    add("--json", type=Path, help="also write the figures and findings to this file")


def _selftest_flags(add: AddArgument) -> None:
    add(
        "--shapes",
        choices=("8b", "135m", "tiny"),
        help="the model to take sizes from (default: 8b on a GPU that holds it, tiny if TRITON_INTERPRET=1, else 135m)",
    )
    add("--json", type=Path, default=Path("selftest.json"), help=f"where to write the report{DEFAULT}")
    add("--full", action="store_true", help="also serve a random model under load, and train a head for it")
    add("--minutes", type=float, help=f"with --full, the time that the stages share (default: {SELFTEST_MINUTES})")
    add(
        "--stage",
        choices=SELFTEST_STAGES,
        action="append",
        help="with --full, run only this stage and what it needs; repeat it for several (default: all)",
    )


def _datastore_flags(add: AddArgument) -> None:
    add("--model", required=True, help="the target, of which only the tokenizer is read: a Hub name or a folder")
    _revision_flag(add)
    add("--corpus", type=Path, nargs="+", required=True, metavar="FILE", help="texts or chats: files, folders or globs")
    add("--output", type=Path, required=True, metavar="DIR", help="the folder to write, which --drafter then takes")
