"""Runs the `doctor` command, which measures a head and prints what is wrong with it."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from decode.core.sampling_params import SamplingParams
from decode.drafters.head.configs import HeadDecodingConfig
from decode.drafters.registry import parse_drafter
from decode.eval.doctor.findings import Finding, diagnose, shown
from decode.eval.doctor.measures import Measures, measure
from decode.eval.prompts import read_questions, take_evenly
from decode.model.checkpoint import ModelCheckpoint
from decode.model.description import check_takes_heads
from decode.model.loading.loader import load_target
from heads.formats.load import OtherTarget
from heads.formats.native import SavedHead, locate, read_config
from spec_common.atomic_io import check_writable, write_json
from spec_common.console import log, out
from spec_common.data.template_kwargs import trained_with
from spec_common.errors import InputError, require, require_positive


def run(args: Namespace, source: ModelCheckpoint, params: SamplingParams) -> None:
    """Diagnoses a head, and exits with status 1 if it finds a fault."""
    require_positive(args, "limit", prefix="--")
    check_takes_heads(source.spec)
    config, *others = parse_drafter(args.drafter)
    if others or not isinstance(config, HeadDecodingConfig):
        raise InputError(f"{args.drafter} is not a single head. Name one, or time other drafters with `bench`.")
    if config.speculative_model:
        read_config(locate(config.speculative_model))  # A mistyped name is an error, not a finding.
    if args.json:
        check_writable(args.json)
    questions = take_evenly(read_questions(args.questions), args.limit)
    require(params.max_tokens > 1, "A reply of one token uses no draft. Raise --max-tokens.")
    for question in questions:
        source.check_prompt(question.prompt(source))

    try:
        saved = config.load(source.spec)
    except InputError as error:
        cause = "another target" if isinstance(error, OtherTarget) else "it does not load"
        _report(args.json, None, [Finding(cause, str(error), "Then run the doctor again.")])
        return
    tree = config.single_request_tree(saved, source)
    target = load_target(source)
    log.print(f"Generating replies to {len(questions)} prompts, and replaying them with the head and its variants")
    measures = measure(target, saved.head, tree, questions, params)
    for label, text in _figures(saved, target.weights_hash, measures):
        out.print(f"{label:<20}{text}")
    _report(args.json, measures, diagnose(saved, target, questions, measures))


def _figures(saved: SavedHead, weights_hash: str, measures: Measures) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line of the report."""
    head = saved.head
    tree = measures.tree
    yield "Head", f"{head.config.kind}, on taps {list(head.taps)}" if head.taps else head.config.kind
    if saved.target_weights_hash is None:
        yield "Fingerprints", "the head has none, so only its sizes were compared with the target's"
    else:
        weights = "the same" if saved.target_weights_hash == weights_hash else "other"
        yield "Fingerprints", f"the same tokenizer, and {weights} weights"
    template_kwargs = trained_with(saved.training)
    if any(template_kwargs):
        yield "Chat template", f"trained with {' and '.join(map(json.dumps, template_kwargs))}"
    if head.kv_shape.layers:
        yield "Rope", shown(head.target.rope)
    yield "Draft vocabulary", f"{len(head.d2t):,} tokens, which cover {measures.vocabulary_coverage:.0%} of the replies"
    yield (
        "Acceptance length",
        f"{measures.acceptance_length:.2f}, with a dynamic tree of {tree.tokens} tokens to depth {tree.depth}",
    )
    yield "  by depth", ", ".join(f"{share:.0%}" for share in measures.acceptance_by_depth)
    by_context = [f"{length:.2f} to {bound:,}" for bound, length in measures.acceptance_by_context.items()]
    yield "  by context", ", ".join(by_context)
    yield "  first guess", f"right {measures.first_guess:.0%} of the time"
    if measures.variants:
        yield "Variants", f"{measures.with_long_chats:.2f} as configured, including the long contexts"
    for variant in measures.variants:
        yield "", f"{variant.acceptance_length:.2f} with {variant.setting} {shown(variant.tried)}"
    yield "A step", f"costs {measures.step_cost:.2f} plain steps, so decoding is {measures.speedup:.2f} times as fast"


def _report(path: Path | None, measures: Measures | None, findings: Sequence[Finding]) -> None:
    for finding in findings:
        out.print(f"\nFinding: {finding.cause}\n  {finding.evidence}\n  {finding.advice}")
    if path:
        figures = None if measures is None else asdict(measures)
        write_json(path, {"findings": [asdict(finding) for finding in findings], "measures": figures})
    if findings:
        sys.exit(1)
    out.print("\nNothing is wrong with this head.")
