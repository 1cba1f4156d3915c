"""Words the error for a bad row, with the advice that fits it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice

from spec_common.data.readers import Row, SkippedRowError
from spec_common.errors import InputError

ROWS_TRIED = 100
FIX_OR_SKIP = "Fix that row, or set data.skip_bad_rows to true."


@contextmanager
def error_context(place: str, advice: str = "Fix that row.") -> Iterator[None]:
    """Adds a row's place and `advice` to an `InputError` that is raised inside it."""
    try:
        yield
    except SkippedRowError:
        raise
    except InputError as error:
        raise InputError(f"{place}: {str(error).rstrip('.')}. {advice}") from None


def describe_skipped(skipped: Counter[str]) -> str:
    """Returns a sentence that counts a log's skipped rows by their reason, or an empty text if there are none."""
    counts = "; ".join(f"{reason}: {count:,}" for reason, count in skipped.items())
    return f"Skipped {counts}. " if skipped else ""


def describe_bad_row(row: Row, error: InputError) -> str:
    """Returns a sentence with the row's place and what is wrong with it."""
    return f"{row.place}: {str(error).rstrip('.')}."


def bad_row_error(
    row: Row, error: InputError, num_good_rows: int, later_rows: Iterable[Row], check: Callable[[Row], object]
) -> InputError:
    """Returns the error to raise for a row that failed `check`, after `num_good_rows` had passed it."""
    advice = FIX_OR_SKIP if num_good_rows else _advice_for_first_row(later_rows, check)
    return InputError(f"{describe_bad_row(row, error)} {advice}")


def _advice_for_first_row(later_rows: Iterable[Row], check: Callable[[Row], object]) -> str:
    """Advises skipping only if one of the next rows passes `check`, since nothing would be left otherwise."""
    num_bad_rows = 1
    try:
        for row in islice(later_rows, ROWS_TRIED - 1):
            if _passes(row, check):
                return FIX_OR_SKIP
            num_bad_rows += 1
    except InputError:  # The file itself is broken further on.
        pass
    if num_bad_rows == 1:
        return "Fix that row."
    return f"None of the first {num_bad_rows} rows can be read, so convert the whole file."


def _passes(row: Row, check: Callable[[Row], object]) -> bool:
    try:
        check(row)
    except InputError:
        return False
    return True
