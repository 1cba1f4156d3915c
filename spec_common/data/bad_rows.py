"""Chooses the advice that goes with a bad row."""

from collections.abc import Callable, Iterable
from itertools import islice

from spec_common.data.readers import Row
from spec_common.errors import InputError

ROWS_TRIED = 100
SKIP = "Mend it, or set data.skip_bad_rows to true."


def advice_for_first_row(later_rows: Iterable[Row], check: Callable[[Row], object]) -> str:
    """Advises skipping a bad first row only if one of the next rows passes `check`, since nothing is left otherwise."""
    failures = 1
    try:
        for row in islice(later_rows, ROWS_TRIED - 1):
            if _passes(row, check):
                return SKIP
            failures += 1
    except InputError:  # the file itself is broken further on
        pass
    if failures == 1:
        return "Mend it."
    return f"None of the first {failures} rows can be read, so convert the whole file."


def _passes(row: Row, check: Callable[[Row], object]) -> bool:
    try:
        check(row)
    except InputError:
        return False
    return True
