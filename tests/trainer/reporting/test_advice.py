"""Tests what a finished run advises."""

import pytest

from trainer.reporting.advice import next_steps
from trainer.reporting.results import fastest_way


@pytest.mark.parametrize(
    ("final_loss", "coverage", "keys"),
    [(0.5, 0.95, ["data.chats"]), (1.4, 0.95, ["train.epochs"]), (1.4, 0.8, ["train.epochs", "head.draft_vocab_size"])],
)
def test_it_names_the_key_to_raise(final_loss, coverage, keys):
    curves = {"train/loss": {2: final_loss, 1: 3.0}, "val/loss": {2: 1.5}, "val/vocabulary_coverage": {2: coverage}}
    assert all(key in line for key, line in zip(keys, next_steps(curves, ""), strict=True))


def test_a_run_of_an_earlier_release_gets_no_advice():
    assert next_steps({"train/loss": {1: 1.0}}, "") == []


def test_n_grams_are_recommended_only_where_they_were_faster():
    slow = {"speedup": 1.1}
    assert fastest_way([slow, {"speedup": 1.3, "speedup_with_ngram": 1.2}])[1:] == (False, 1.3)
    assert fastest_way([slow, {"speedup": 1.0, "speedup_with_ngram": 1.2}])[1:] == (True, 1.2)
