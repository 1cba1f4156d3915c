"""A user's text stays text on its way to the terminal, whichever library passes it on."""

import io
import logging
import os
import warnings

import pytest

from spec_common import console
from spec_common.errors import InputError

NASTY, SPELT_OUT = "a\x1b[2J\x07\r\x9b", r"a\x1b[2J\x07\r\x9b"


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))


def test_warnings_and_log_records_spell_out_control_characters():
    stream = io.StringIO()
    logger = logging.Logger("a library")
    logger.addHandler(logging.StreamHandler(stream))

    def main(_):
        stream.write(warnings.formatwarning(UserWarning(NASTY), UserWarning, "library.py", 1))
        logger.warning("Cannot draw %s", NASTY)
        logger.error("A step failed.", exc_info=ValueError(NASTY))

    console.run_command(main)
    assert stream.getvalue().count(SPELT_OUT) == 3 and "\x1b" not in stream.getvalue()


@pytest.mark.parametrize(("kind", "start"), [(InputError, "error: "), (OSError, "error: "), (ValueError, "Traceback")])
def test_an_error_spells_them_out(kind, start):
    def main(_):
        raise kind(NASTY)

    with pytest.raises(SystemExit) as ended:
        console.run_command(main)
    assert ended.value.code.startswith(start) and SPELT_OUT in ended.value.code


def test_last_words_get_past_a_progress_bar_on_a_terminal(monkeypatch, capsys):
    os.environ.update(TTY_COMPATIBLE="1", TERM="xterm")
    monkeypatch.setattr(console, "log", console.PlainConsole(stderr=True))
    with console.progress("Training", 2):
        console.print_last_words(NASTY)
    assert f"{SPELT_OUT}\n" in capsys.readouterr().err
