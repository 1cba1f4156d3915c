"""Validates every config with pydantic, and words the errors for users. It does not import torch.

A config is a dataclass whose annotations state the types and ranges:

    @config(prefix="train.")  # Errors then name train.lr. `frozen` and `kw_only` work as in `dataclass`.
    class TrainConfig:
        lr: Positive[float] = 1e-3
        depth: Positive[int] | None = None
        momentum: Annotated[float, Range(ge=0, lt=1)] = 0.9
        warm_start: str | Path | None = None

        def __post_init__(self) -> None:
            require(...)  # Checks that span several fields go here, and run after those of single fields.

`TrainConfig(lr=0)` raises InputError("train.lr is 0. Set it to a number above 0."). Every subclass needs `@config`
too, since a plain `@dataclass` would replace the validating constructor. Annotate numbers with a range type, because
pydantic alone takes True and "3" for an int. Annotate a field with `SkipValidation[...]` to store it unchecked.

Values from YAML, JSON or flags first go through `typed`, which reads "1e-2" as a number and "null" as None.
"""

import inspect
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache, partial, reduce, wraps
from numbers import Integral, Real
from os import PathLike, fspath
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import pydantic.dataclasses
from pydantic import BeforeValidator, ConfigDict, Field, PlainValidator, TypeAdapter, ValidationError, ValidationInfo

from spec_common.errors import InputError, require

T = TypeVar("T")

TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}
PLURAL_TYPE_NAMES = {int: "whole numbers", float: "numbers", str: "strings"}
BOOL_WORDS = {"true": True, "yes": True, "false": False, "no": False}
# These mean that the constructor was called wrongly, for which any Python function raises TypeError.
CALL_ERRORS = ("missing", "unexpected_keyword_argument", "unexpected_positional_argument", "multiple_argument_values")
PYDANTIC_OPTIONS = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


@dataclass(frozen=True)
class Range:
    """Marks an int or a float as a finite number within these bounds. It is stored as a plain Python number.

    NumPy's scalars are accepted, and booleans and text are not. Unless `strict` is set, a tensor of one element is
    accepted too, and so is 2.0 for a whole number.
    """

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    strict: bool = False

    def __get_pydantic_core_schema__(self, kind: type, handler: Any) -> Any:
        options: dict[str, Any] = {name: value for name, value in vars(self).items() if value is not None}
        if kind is float:
            options["allow_inf_nan"] = False
        return handler.generate_schema(Annotated[kind, Field(**options), BeforeValidator(self._plain_number)])

    def _plain_number(self, value: Any) -> int | float:
        if type(value) in (int, float):
            return value
        if not self.strict and hasattr(value, "reshape") and len(value.reshape(-1)) == 1:
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise ValueError("not a number")
        return int(value) if isinstance(value, Integral) else float(value)

    def describe(self) -> str:
        """Returns the bounds as words that follow "a number"."""
        if self.ge is not None and self.le is not None:
            return f"from {self.ge} to {self.le}"
        phrases = {"above {}": self.gt, "of at least {}": self.ge, "below {}": self.lt, "up to {}": self.le}
        return " and ".join(phrase.format(bound) for phrase, bound in phrases.items() if bound is not None)


def _parse_path(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


PathText = Annotated[str, BeforeValidator(_parse_path)]  # It also takes a Path, and stores it as text.
Number = Annotated[T, Range()]
Positive = Annotated[T, Range(gt=0)]
NonNegative = Annotated[T, Range(ge=0)]
Probability = Annotated[float, Range(ge=0, le=1)]


@overload
def config(cls: type[T], /) -> type[T]: ...
@overload
def config(
    *, frozen: bool = False, kw_only: bool = False, prefix: str | None = None
) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(field_specifiers=(field,))
def config(cls: Any = None, /, *, frozen: bool = False, kw_only: bool = False, prefix: str | None = None) -> Any:
    """Makes a dataclass whose constructor raises InputError for a bad value. Subclasses inherit `prefix`."""
    if cls is None:
        return partial(config, frozen=frozen, kw_only=kw_only, prefix=prefix)
    cls = pydantic.dataclasses.dataclass(cls, frozen=frozen, kw_only=kw_only, config=PYDANTIC_OPTIONS)
    if prefix is not None:
        cls._key_prefix = prefix
    validate = cls.__init__

    @wraps(validate)
    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            validate(self, *args, **kwargs)
        except ValidationError as error:
            raise _constructor_error(cls, error, args, kwargs) from None

    _move_signature(cls, __init__)
    cls.__init__ = __init__
    return cls


def _move_signature(cls: Any, constructor: Any) -> None:
    """Moves pydantic's signature to the constructor. On the class, it would hide a plain subclass's new fields."""
    signature = inspect.signature(cls)
    instance = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    constructor.__signature__ = signature.replace(parameters=[instance, *signature.parameters.values()])
    del cls.__signature__


def _constructor_error(cls: Any, error: ValidationError, args: Sequence[Any], kwargs: dict[str, Any]) -> Exception:
    """Finds the argument that a config's constructor refused, and returns the exception to raise for it."""
    problem = error.errors()[0]
    if not problem["loc"]:  # `__post_init__` raised it.
        return problem["ctx"]["error"]
    name = problem["loc"][0]
    if problem["type"] in CALL_ERRORS and len(problem["loc"]) == 1:
        return TypeError(f"{cls.__name__}(): {problem['msg'].lower()}: {name!r}")
    if isinstance(name, int):
        value = args[name]
        name = [item.name for item in fields(cls) if not item.kw_only][name]
    else:
        value = kwargs[name]
    kind = get_type_hints(cls, include_extras=True)[name]
    return explain(error, getattr(cls, "_key_prefix", "") + name, value, kind)


def explain(error: ValidationError, key: str, value: Any, kind: Any) -> InputError:
    """Words pydantic's refusal of `value` for the type `kind`: the key, what was found, and what to set."""
    problems = error.errors()
    for problem in problems:
        cause = problem.get("ctx", {}).get("error")
        if isinstance(cause, InputError):  # One of our own validators has worded it already.
            return cause
    found = f"is {shown(value)}"
    refused = problems[0]["input"]
    if isinstance(value, Mapping | list | tuple) and isinstance(refused, str | Real):
        found = f"holds {shown(refused)}"
    return InputError(f"{key} {found}. Set it to {type_name(kind, mention_null=False)}.")


def shown(value: Any) -> str:
    """Returns a value's repr, cut short enough to quote in a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an int of thousands of digits.
        return "too long to print"


def type_name(kind: Any, mention_null: bool = True) -> str:
    """Describes a type in plain words, such as "a whole number above 0"."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin is Annotated:
        return type_name(arguments[0], mention_null) + _bounds(kind)
    if origin in (Union, UnionType):
        return " or ".join(type_name(option) for option in arguments if mention_null or option is not NoneType)
    if origin is Literal:
        return " or ".join(map(str, arguments))
    if origin in (list, tuple, set, Sequence):
        return f"a list of {_plural_name(arguments[0])}"
    if origin is dict and arguments[1] is not Any:
        return f"a mapping from {_plural_name(arguments[0])} to {_plural_name(arguments[1])}"
    if origin is dict or is_dataclass(kind):
        return "a mapping"
    return TYPE_NAMES.get(kind) or f"a {getattr(kind, '__name__', kind)}"


def _plural_name(kind: Any) -> str:
    if get_origin(kind) is Annotated:
        return _plural_name(get_args(kind)[0]) + _bounds(kind)
    if get_origin(kind) in (list, tuple, Sequence):
        return "lists"
    return PLURAL_TYPE_NAMES.get(kind, "mappings" if is_dataclass(kind) else "values")


def _bounds(annotated: Any) -> str:
    phrases = [mark.describe() for mark in get_args(annotated) if isinstance(mark, Range)]
    return "".join(f" {phrase}" for phrase in phrases if phrase)


def typed(value: Any, kind: Any, key: str) -> Any:
    """Converts a value from YAML, JSON or a flag to the type `kind`. `key` names the value in an error."""
    try:
        return _adapter(kind).validate_python(value, strict=True, context={"key": key})
    except ValidationError as error:
        require(value is not None, f"{key} is empty. Give it a value, or remove it for the default.")
        raise explain(error, key, value, kind) from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_with_parsers(kind))


def _with_parsers(kind: Any) -> Any:
    """Returns `kind` with a parser before each part. A parser passes on what it cannot read, for pydantic to refuse."""
    origin = get_origin(kind)
    arguments: Any = get_args(kind)
    parser: Callable[..., Any] | None
    if is_dataclass(kind):
        return Annotated[Any, PlainValidator(partial(_parse_dataclass, kind))]
    if origin in (Union, UnionType):
        kind = reduce(operator.or_, map(_with_parsers, arguments))
        parser = _parse_null if NoneType in arguments else None
    elif origin is Literal:
        parser = partial(_parse_choice, arguments)
    elif origin is list:
        kind = origin[_with_parsers(arguments[0])]
        parser = _parse_list
    elif origin is dict:
        kind = origin[Any, _with_parsers(arguments[1])]
        parser = None
    else:
        parsers: dict[Any, Any] = {int: _parse_int, float: _parse_float, bool: _parse_bool, str: _parse_text}
        parser = parsers.get(kind)
    if kind is NoneType:
        return kind
    if parser is not None:
        kind = Annotated[kind, BeforeValidator(parser)]
    return Annotated[kind, BeforeValidator(_parse_path)]


def _is_text_or_number(value: Any) -> bool:
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _parse_null(value: Any) -> Any:
    return None if isinstance(value, str) and value.lower() == "null" else value


def _parse_bool(value: Any) -> Any:
    return BOOL_WORDS.get(value.lower(), value) if isinstance(value, str) else value


def _parse_list(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _parse_choice(choices: Sequence[Any], value: Any) -> Any:
    for choice in choices:
        if str(choice) == str(value).lower():
            return choice
    raise ValueError("not one of the choices")


def _parse_float(value: Any) -> float:
    if not _is_text_or_number(value):
        raise ValueError("not a number")
    return float(str(value))


def _parse_int(value: Any) -> Any:
    """Reads digits exactly, and also takes a whole number that is written as a float, such as 1e5."""
    if _is_text_or_number(value) and str(value).lstrip("-").isdecimal():
        return int(str(value))
    number = _parse_float(value)
    return int(number) if number.is_integer() else value


def _parse_text(value: Any, info: ValidationInfo) -> Any:
    if not _is_text_or_number(value):
        return value
    require(str(value).isprintable(), f"{_key(info)} has a character that cannot be printed. Remove it.")
    return str(value)


def _parse_dataclass(kind: Any, value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, dict):
        raise ValueError("not a mapping")
    key = _key(info)
    hints = get_type_hints(kind)
    given = {str(name).lower(): item for name, item in value.items()}
    required = [item.name for item in fields(kind) if item.default is MISSING]
    optional = [name for name in hints if name not in required]
    require(
        set(required) <= given.keys() <= hints.keys(),
        f"{key} has an entry with {', '.join(given) or 'no keys'}. "
        f"Give it {', '.join(required)}, and any of {', '.join(optional)}.",
    )
    return kind(**{name: typed(item, hints[name], f"{name}, in {key}") for name, item in given.items()})


def _key(info: Any) -> str:
    return info.context["key"]


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of a nested mapping under its dotted key, such as `train.lr`.

    A mapping whose key ends in `_kwargs` has the user's own names in it, and counts as one value.
    """
    for key, value in values.items():
        if isinstance(value, Mapping) and value and not str(key).lower().endswith("_kwargs"):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `flatten`."""
    root: dict[str, Any] = {}
    for key, value in settings.items():
        *path, last = key.split(".")
        section = root
        for name in path:
            section = section.setdefault(name, {})
        section[last] = value
    return root
