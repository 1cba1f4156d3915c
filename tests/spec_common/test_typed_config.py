"""Tests the one way in which configs are validated."""

import inspect
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from spec_common.errors import InputError, require
from spec_common.typed_config import NonNegative, PathText, Positive, Probability, config, typed


@config(prefix="demo.")
class Base:
    count: Positive[int] = 1
    share: Probability | None = None

    def __post_init__(self):
        require(self.count != 13, "13 is unlucky.")


@config(kw_only=True)
class Derived(Base):
    path: PathText | None = None
    ids: list[NonNegative[int]] | None = None


@pytest.mark.parametrize("count", [2, 2.0, np.int64(2), torch.tensor(2)])
def test_any_scalar_is_stored_as_a_plain_number(count):
    assert repr(Base(count).count) == "2"


@pytest.mark.parametrize("count", [0, 1.5, True, torch.tensor(True), "2", None, math.nan, math.inf])
def test_a_bad_value_is_named_with_the_inherited_prefix(count):
    with pytest.raises(InputError, match=r"^demo\.count is .*\. Set it to a whole number above 0\.$"):
        Derived(count)


def test_a_bad_item_is_quoted():
    with pytest.raises(InputError, match=r"demo\.ids holds -1\."):
        Derived(ids=[0, -1])


def test_it_is_still_a_dataclass():
    made = Derived(2, 0.5, path=Path("a"), ids=range(2))
    assert asdict(replace(made, count=3)) == {"count": 3, "share": 0.5, "path": "a", "ids": [0, 1]}
    with pytest.raises(InputError, match=r"^13 is unlucky\.$"):
        replace(made, count=13)
    with pytest.raises(TypeError, match="typo"):
        Base(typo=1)


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [("1e-2", float, 0.01), ("1e3", int, 1000), ("010", int, 10), ("No", bool, False), ("null", str | None, None)],
)
def test_text_is_read_as_the_declared_type(text, kind, value):
    assert repr(typed(text, kind, "key")) == repr(value)


def test_the_signature_lists_the_fields_even_for_a_plain_subclass():
    @dataclass
    class Plain(Base):
        extra: int = 0

    assert list(inspect.signature(Derived).parameters) == ["count", "share", "path", "ids"]
    assert list(inspect.signature(Plain).parameters) == ["count", "share", "extra"]
