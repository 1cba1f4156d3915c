"""From a head's files and its measures to what is wrong with it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from decode.eval.doctor.measures import Measures
from decode.model.target import Target
from heads.formats.native import SavedHead

# A variant is blamed if it has this many times the stated setting's accepted drafts, and a little more than noise.
CLEARLY_BETTER, NOISE = 1.02, 0.01
MIN_FIRST_DRAFT_ACCURACY, MIN_COVERAGE = 0.2, 0.7
FADED = 0.4  # of the accepted drafts that it has elsewhere
MIN_SPEEDUP = 1.0
FIT_AGAIN = "`python -m trainer fit --train.warm_start` with this head"


@dataclass(frozen=True)
class Finding:
    cause: str
    evidence: str
    advice: str


def diagnose(saved: SavedHead, target: Target, measures: Measures) -> list[Finding]:
    """The vaguer findings are made only where no sharper one explains the figures."""
    findings = [*_weights(saved), *_target(saved, target), *_vocabulary(saved, measures), *_rope(saved, target)]
    findings += [finding for finding in _settings(measures) if finding.cause not in {f.cause for f in findings}]
    return findings or list(_acceptance(saved, measures)) or list(_cost(measures))


def shown(value: Any) -> str:
    if isinstance(value, dict):  # a rope
        base, kind = value["rope_theta"], value["rope_type"]
        return f"base {base:g}" if kind == "default" else f"base {base:g} with {kind} scaling"
    return str(value).lower()


def _weights(saved: SavedHead) -> Iterator[Finding]:
    weights = dict(saved.head.named_parameters())
    if broken := [name for name, weight in weights.items() if not weight.isfinite().all()]:
        advice = "Train again with a lower train.lr, or copy the head again."
        yield Finding("broken weights", f"{broken[0]} holds NaN or infinity.", advice)


def _target(saved: SavedHead, target: Target) -> Iterator[Finding]:
    made_for = saved.head.target.name
    advice = f"Serve that model as it was, or adapt the head to this one: {FIT_AGAIN}."
    if saved.target_weights_hash not in (None, target.weights_hash):
        evidence = (
            f"The head was trained on {made_for}, with other weights: another fine-tune, adapter or quantisation."
        )
        yield Finding("another target", evidence, advice)
    elif saved.has_other_embeddings(target.embed):
        evidence = f"The head came with other embeddings: those of {made_for}, or ones that were trained with it."
        yield Finding("another target", evidence, advice)


def _vocabulary(saved: SavedHead, measures: Measures) -> Iterator[Finding]:
    head, coverage = saved.head, measures.vocabulary_coverage
    size = len(head.d2t)
    if size < head.target.vocab_size and not head.d2t.any() and measures.first_guess < MIN_FIRST_DRAFT_ACCURACY:
        yield Finding(
            "vocabulary map lost",
            f"d2t is all zeros, so the head's {size:,} outputs are read as the tokens 0 to {size - 1:,}.",
            "Take d2t from the checkpoint that these weights were trained with. One built from other data will not do.",
        )
    elif coverage < MIN_COVERAGE:
        yield Finding(
            "small draft vocabulary",
            f"Only {coverage:.0%} of the tokens in these replies are among the {size:,} that the head can draft.",
            "Train a new head on prompts like these, or with a larger head.draft_vocab_size.",
        )


def _rope(saved: SavedHead, target: Target) -> Iterator[Finding]:
    """We train with the target's. A small head loses too little to a wrong one for the variants to show it."""
    stated, trained = saved.head.target.rope, target.source.spec.rope
    inherited = saved.training and saved.training["recipe"]["train"].get("warm_start")
    if saved.target_weights_hash == target.weights_hash and not inherited and stated != trained:
        yield Finding(
            "wrong rope",
            f"Its config has rope {shown(stated)}, and it was trained with its target's, {shown(trained)}.",
            f"Set the rope in the head's config.json to {json.dumps(trained)}.",
        )


def _settings(measures: Measures) -> Iterator[Finding]:
    stated = measures.with_long_chats
    working = [variant for variant in measures.variants if variant.first_guess >= MIN_FIRST_DRAFT_ACCURACY]
    best = max(working, key=lambda variant: variant.acceptance_length, default=None)
    if best and best.acceptance_length - 1 > CLEARLY_BETTER * (stated - 1) + NOISE:
        numbering = (
            " That is head.taps in our format, and eagle_aux_hidden_state_layer_ids or aux_hidden_state_layer_ids in "
            "others. The lists under eagle_config and dflash_config hold numbers that are each one less."
        ) * (best.setting == "taps")
        yield Finding(
            f"wrong {best.setting}",
            f"With {best.setting} {shown(best.tried)} it accepts {best.acceptance_length:.2f}, and with the stated "
            f"{shown(best.stated)} only {stated:.2f}.",
            f"Set {best.setting} to {shown(best.tried)} in the head's config.json.{numbering}",
        )


def _acceptance(saved: SavedHead, measures: Measures) -> Iterator[Finding]:
    length, by_context = measures.acceptance_length, measures.acceptance_by_context
    if measures.first_guess < MIN_FIRST_DRAFT_ACCURACY:
        yield Finding(
            "untrained weights",
            f"Its best guess at the next token is right {measures.first_guess:.0%} of the time, and no other setting "
            "helps. Minutes of training give a small model's head 30%.",
            "Check that these are the trained weights, and for this model. If so, train it on more data.",
        )
    elif saved.training and length - 1 < FADED * (saved.training["acceptance_length"] - 1):
        yield Finding(
            "unfamiliar prompts",
            f"It accepts {length:.2f} here, and {saved.training['acceptance_length']:.2f} in its validation.",
            f"Train it on prompts like these: {FIT_AGAIN}, and --data.path.",
        )
    elif by_context[longest := max(by_context)] - 1 < FADED * (length - 1):
        yield Finding(
            "long contexts",
            f"It accepts {length:.2f} here, and {by_context[longest]:.2f} beyond {longest // 2:,} tokens.",
            f"If you serve such lengths, train it on them: {FIT_AGAIN}, and a larger data.max_length.",
        )


def _cost(measures: Measures) -> Iterator[Finding]:
    if measures.speedup < MIN_SPEEDUP:
        yield Finding(
            "costly step",
            f"The head is sound and accepts {measures.acceptance_length:.2f}, but a step with its "
            f"{measures.tree.tokens} draft tokens costs {measures.step_cost:.2f} plain steps on this device.",
            "Find a smaller tree with `python -m decode tune`, and serve without --fixed-draft.",
        )
