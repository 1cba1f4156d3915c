"""Keeps track of the `chat_template_kwargs` that a head was trained with, such as whether the target was thinking."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from spec_common.typed_config import typed

TemplateKwargs = dict[str, Any]
RECORD_KEY = "chat_template_kwargs"  # in the record of a head's training
# Data with more different sets of variables than this uses them for each row's own facts, such as its date.
MAX_RECORDED = 16


class TemplateKwargsCounter:
    """Counts the chats that have each set of variables."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add(self, template_kwargs: TemplateKwargs) -> None:
        if len(self._counts) <= MAX_RECORDED:
            self._counts[json.dumps(template_kwargs, sort_keys=True)] += 1

    def most_common(self) -> list[TemplateKwargs]:
        """Returns the sets, most common first, or none if there are too many to record."""
        if len(self._counts) > MAX_RECORDED:
            return []
        return [json.loads(text) for text, _ in self._counts.most_common()]


def trained_with(training: Mapping[str, Any] | None) -> list[TemplateKwargs]:
    """Returns the sets of variables in the record of a head's training, most common first, or none if not known."""
    if not training:
        return []
    recorded = training.get(RECORD_KEY, [{}])  # Earlier releases gave the template no variables.
    return typed(recorded, list[dict[str, Any]], f"The head's {RECORD_KEY}")
