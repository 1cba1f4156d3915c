"""The one error for what a user can mend. It lives in the lowest package so that all can raise it."""

import math
from importlib.util import find_spec


class InputError(ValueError):
    """Says what was found, what was needed and what to do. Commands print it without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def require_positive(config: object, *names: str, prefix: str = "") -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 < value < math.inf, f"{prefix}{name} is {value}. Set it above 0.")


def require_not_negative(config: object, *names: str, prefix: str = "") -> None:
    for name in names:
        value = getattr(config, name)
        require(value is None or 0 <= value < math.inf, f"{prefix}{name} is {value}. Set it to 0 or more.")


def is_installed(package: str) -> bool:
    """A mere folder of that name, such as the wandb/ that W&B leaves behind, would import too."""
    spec = find_spec(package)
    return bool(spec and spec.origin)


def require_package(package: str, feature: str) -> None:
    require(is_installed(package), f"{feature} needs {package}. Run `pip install {package}`.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
