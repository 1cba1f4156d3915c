"""Walks plain data: tensors and simple values, nested in dataclasses, tuples, lists and dicts."""

from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from torch import Tensor

Data = TypeVar("Data")


def map_tensors(function: Callable[[Tensor], Tensor], data: Data) -> Data:
    """Returns a copy of `data` with each tensor replaced. Values that its dataclasses had cached are left behind."""
    value: Any = data
    if isinstance(value, Tensor):
        value = function(value)
    elif isinstance(value, tuple | list):
        value = type(value)(map_tensors(function, item) for item in value)
    elif isinstance(value, dict):
        value = {key: map_tensors(function, item) for key, item in value.items()}
    elif is_dataclass(type(value)):
        value = replace(value, **{name: map_tensors(function, item) for name, item in _parts(value) or ()})
    return value


def tensors_of(data: Any) -> list[Tensor]:
    """Lists the tensors, in the order in which `map_tensors` visits them."""
    if isinstance(data, Tensor):
        return [data]
    return [tensor for _, item in _parts(data) or () for tensor in tensors_of(item)]


def signature(data: Any) -> Hashable:
    """Describes everything but the values inside the tensors. Code does the same work for data with one signature."""
    if isinstance(data, Tensor):
        return data.shape, data.dtype
    parts = _parts(data)
    if parts is None:
        return data
    return type(data), *((name, signature(item)) for name, item in parts)


def _parts(data: Any) -> list[tuple[Any, Any]] | None:
    """Returns a container's items with their names, or None for a simple value."""
    if isinstance(data, tuple | list):
        return list(enumerate(data))
    if isinstance(data, dict):
        return list(data.items())
    if is_dataclass(type(data)):
        return [(field.name, getattr(data, field.name)) for field in fields(data) if field.init]
    return None
