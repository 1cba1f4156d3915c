"""Works out what is wrong with a head, from its files and its measurements."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

from decode.eval.doctor.measures import Measures
from decode.eval.prompts import Question
from decode.model.target import Target
from decode.model.tokenizer import ChatFormat
from heads.formats.native import SavedHead
from spec_common.data.template_kwargs import TemplateKwargs, trained_with
from spec_common.errors import InputError

# The counts of accepted draft tokens below are per step, which is the acceptance length minus 1.
# A setting is reported as wrong if a variant accepts more than VARIANT_MIN_RATIO * the stated count + VARIANT_NOISE.
VARIANT_MIN_RATIO = 1.02
VARIANT_NOISE = 0.01
MIN_FIRST_DRAFT_ACCURACY = 0.2
MIN_COVERAGE = 0.7
# Prompts or long contexts are reported if the head accepts less than this share of its count elsewhere.
MIN_ACCEPTED_SHARE = 0.4
MIN_SPEEDUP = 1.0
FIT_AGAIN = "`headstart fit --train.warm_start` with this head"


@dataclass(frozen=True)
class Finding:
    """Describes one problem, and how to fix it."""

    cause: str
    evidence: str
    advice: str


def diagnose(saved: SavedHead, target: Target, questions: Sequence[Question], measures: Measures) -> list[Finding]:
    """Returns the specific findings. General ones, on acceptance and then on cost, are made only if there are none."""
    findings = [
        *_check_weights(saved),
        *_check_target(saved, target),
        *_check_template_kwargs(saved, target.source.chat, questions),
        *_check_vocabulary(saved, measures),
        *_check_rope(saved, target),
    ]
    known_causes = {finding.cause for finding in findings}
    findings += [finding for finding in _check_settings(measures) if finding.cause not in known_causes]
    return findings or list(_check_acceptance(saved, measures)) or list(_check_cost(measures))


def shown(value: Any) -> str:
    """Formats the value of a setting for a message."""
    if isinstance(value, dict):  # Only RoPE parameters are a dict.
        base = value["rope_theta"]
        kind = value["rope_type"]
        return f"base {base:g}" if kind == "default" else f"base {base:g} with {kind} scaling"
    return str(value).lower()


def _check_weights(saved: SavedHead) -> Iterator[Finding]:
    weights = dict(saved.head.named_parameters())
    broken = [name for name, weight in weights.items() if not weight.isfinite().all()]
    if broken:
        advice = "Train again with a lower train.lr, or copy the head again."
        yield Finding("broken weights", f"{broken[0]} holds NaN or infinity.", advice)


def _check_target(saved: SavedHead, target: Target) -> Iterator[Finding]:
    made_for = saved.head.target.name
    advice = f"Serve that model as it was, or adapt the head to this one: {FIT_AGAIN}."
    if saved.target_weights_hash not in (None, target.weights_hash):
        evidence = (
            f"The head was trained on {made_for}, with other weights: another revision, fine-tune, "
            "adapter or quantisation."
        )
        yield Finding("another target", evidence, advice)
    elif saved.has_other_embeddings(target.embed):
        evidence = f"The head came with other embeddings: those of {made_for}, or ones that were trained with it."
        yield Finding("another target", evidence, advice)


def _check_template_kwargs(saved: SavedHead, chat: ChatFormat, questions: Sequence[Question]) -> Iterator[Finding]:
    """Compares prompts and not variables, because a variable that is set to the template's default changes nothing."""
    trained = trained_with(saved.training)
    if not trained:
        return
    for question in questions:
        served = chat.with_template_kwargs(question.template_kwargs)
        if question.is_raw or any(_renders_alike(served, template_kwargs, question) for template_kwargs in trained):
            continue
        served_text = json.dumps(served.template_kwargs)
        yield Finding(
            "other chat_template_kwargs",
            f"The head was trained with {' and '.join(map(json.dumps, trained))}, and {served_text} renders these "
            "prompts differently. That changes the replies, as thinking does.",
            f"Serve with --chat-template-kwargs {shlex.quote(json.dumps(trained[0]))}, or adapt the head: {FIT_AGAIN}, "
            f"and --data.chat_template_kwargs {shlex.quote(served_text)}.",
        )
        return


def _renders_alike(served: ChatFormat, template_kwargs: TemplateKwargs, question: Question) -> bool:
    trained = copy(served)
    trained.template_kwargs = {}
    with suppress(InputError):  # This template may not take the variables that the head was trained with.
        text = trained.with_template_kwargs(template_kwargs).text(question.messages(), question.tools)
        return text == served.text(question.messages(), question.tools)
    return False


def _check_vocabulary(saved: SavedHead, measures: Measures) -> Iterator[Finding]:
    head = saved.head
    coverage = measures.vocabulary_coverage
    size = len(head.d2t)
    if size < head.target.vocab_size and not head.d2t.any() and measures.first_guess < MIN_FIRST_DRAFT_ACCURACY:
        yield Finding(
            "vocabulary map lost",
            f"d2t is all zeros, so the head's {size:,} outputs are read as the tokens 0 to {size - 1:,}.",
            "Take d2t from the checkpoint that these weights were trained with. One from other data will not match.",
        )
    elif coverage < MIN_COVERAGE:
        yield Finding(
            "small draft vocabulary",
            f"Only {coverage:.0%} of the tokens in these replies are among the {size:,} that the head can draft.",
            "Train a new head on prompts like these, or with a larger head.draft_vocab_size.",
        )


def _check_rope(saved: SavedHead, target: Target) -> Iterator[Finding]:
    """Compares the head's RoPE parameters with the target's, which Headstart trains with.

    A small head loses too little acceptance with wrong ones for the variants to reveal it.
    """
    stated = saved.head.target.rope
    trained = target.source.spec.rope
    warm_started = saved.training and saved.training["recipe"]["train"].get("warm_start")
    has_own_rope = warm_started or getattr(saved.head.config, "rope_theta", None)
    if saved.target_weights_hash == target.weights_hash and not has_own_rope and stated != trained:
        yield Finding(
            "wrong rope",
            f"Its config has rope {shown(stated)}, and it was trained with its target's, {shown(trained)}.",
            f"Set the rope in the head's config.json to {json.dumps(trained)}.",
        )


def _check_settings(measures: Measures) -> Iterator[Finding]:
    stated_length = measures.with_long_chats
    working = [variant for variant in measures.variants if variant.first_guess >= MIN_FIRST_DRAFT_ACCURACY]
    best = max(working, key=lambda variant: variant.acceptance_length, default=None)
    if best and best.acceptance_length - 1 > VARIANT_MIN_RATIO * (stated_length - 1) + VARIANT_NOISE:
        advice = f"Set {best.setting} to {shown(best.tried)} in the head's config.json."
        if best.setting == "taps":
            advice += (
                " The key is head.taps in Headstart's format, and eagle_aux_hidden_state_layer_ids or "
                "aux_hidden_state_layer_ids in others. In a list under eagle_config or dflash_config, subtract 1 from "
                "each number."
            )
        evidence = (
            f"Its acceptance length is {best.acceptance_length:.2f} with {best.setting} {shown(best.tried)}, and only "
            f"{stated_length:.2f} with the stated {shown(best.stated)}."
        )
        yield Finding(f"wrong {best.setting}", evidence, advice)


def _check_acceptance(saved: SavedHead, measures: Measures) -> Iterator[Finding]:
    length = measures.acceptance_length
    by_context = measures.acceptance_by_context
    longest = max(by_context, default=0)
    if measures.first_guess < MIN_FIRST_DRAFT_ACCURACY:
        yield Finding(
            "untrained weights",
            f"Its first draft token is accepted {measures.first_guess:.0%} of the time, and no other setting helps. "
            "A small model's head reaches 30% after a few minutes of training.",
            "Check that these are the trained weights, and for this model. If so, train it on more data.",
        )
    elif saved.training and length - 1 < MIN_ACCEPTED_SHARE * (saved.training["acceptance_length"] - 1):
        yield Finding(
            "unfamiliar prompts",
            f"Its acceptance length is {length:.2f} here, "
            f"and {saved.training['acceptance_length']:.2f} in its validation.",
            f"Train it on prompts like these: {FIT_AGAIN}, and --data.path.",
        )
    elif by_context[longest] - 1 < MIN_ACCEPTED_SHARE * (length - 1):
        yield Finding(
            "long contexts",
            f"Its acceptance length is {length:.2f} here, "
            f"and {by_context[longest]:.2f} beyond {longest // 2:,} tokens.",
            f"If you serve such lengths, train it on them: {FIT_AGAIN}, and a larger data.max_length.",
        )


def _check_cost(measures: Measures) -> Iterator[Finding]:
    if measures.speedup < MIN_SPEEDUP:
        yield Finding(
            "costly step",
            f"The head works, with an acceptance length of {measures.acceptance_length:.2f}, but a step with its "
            f"{measures.tree.tokens} draft tokens costs {measures.step_cost:.2f} plain steps on this device.",
            "Find a smaller tree with `headstart tune`, and serve without --fixed-draft.",
        )
