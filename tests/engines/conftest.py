"""Runs scripts in the Python environments of other engines."""

import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def external_script():
    """Makes a function that runs a script of this folder with the Python that a variable names, or skips the test."""

    def runner(variable, script):
        python = os.environ.get(variable)
        if not python:
            pytest.skip(f"{variable} does not name a Python with that package; see docs/export.md")
        env = {key: value for key, value in os.environ.items() if key not in ("TRITON_INTERPRET", "HF_HUB_OFFLINE")}

        def run(*arguments):
            command = [python, Path(__file__).with_name(script), *map(str, arguments)]
            result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800)
            assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]

        return run

    return runner
