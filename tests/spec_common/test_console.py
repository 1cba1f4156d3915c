"""Tests that control characters in a user's text are escaped, whichever library prints it."""

import io
import logging
import os
import warnings

import pytest

from spec_common import console
from spec_common.errors import InputError

RAW = "a\x1b[2J\x07\r\x9b"
ESCAPED = r"a\x1b[2J\x07\r\x9b"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_warnings_and_log_records_escape_control_characters():
    stream = io.StringIO()
    logger = logging.Logger("a library")
    logger.addHandler(logging.StreamHandler(stream))

    def main(_):
        stream.write(warnings.formatwarning(UserWarning(RAW), UserWarning, "library.py", 1))
        logger.warning("Cannot draw %s", RAW)
        logger.error("A step failed.", exc_info=ValueError(RAW))

    console.run_command(main)
    assert stream.getvalue().count(ESCAPED) == 3 and "\x1b" not in stream.getvalue()


@pytest.mark.parametrize(("kind", "start"), [(InputError, "error: "), (OSError, "error: "), (ValueError, "Traceback")])
def test_an_error_escapes_them(kind, start):
    def main(_):
        raise kind(RAW)

    with pytest.raises(SystemExit) as ended:
        console.run_command(main)
    assert ended.value.code.startswith(start) and ESCAPED in ended.value.code


def test_an_exit_message_gets_past_a_progress_bar_on_a_terminal(monkeypatch, capsys):
    os.environ.update(TTY_COMPATIBLE="1", TERM="xterm")
    monkeypatch.setattr(console, "log", console.PlainConsole(stderr=True))
    with console.progress("Training", 2):
        console.print_exit_message(RAW)
    assert f"{ESCAPED}\n" in capsys.readouterr().err
