"""Defines the one error for mistakes that a user can fix, and the helpers that raise it."""

import math
from importlib.util import find_spec


class InputError(ValueError):
    """Says what was found, what was needed and what to do. Commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    """Raises InputError with the message unless the condition holds."""
    if not condition:
        raise InputError(message)


def require_positive(config: object, *names: str, prefix: str = "") -> None:
    """Checks attributes of an object that is not a `@config` class, such as parsed flags. None passes."""
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < math.inf, f"{prefix}{name} is {value}. Set it above 0.")


def is_installed(package: str) -> bool:
    """Tells whether a package is installed. A bare folder of its name, such as W&B's wandb/, does not count."""
    spec = find_spec(package)
    return bool(spec and spec.origin)


def require_package(package: str, feature: str) -> None:
    require(is_installed(package), f"{feature} needs {package}. Run `pip install {package}`.")


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, which is short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
