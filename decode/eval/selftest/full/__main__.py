"""Runs a stage that has no command of its own. `stages.py` gives it the stage's name and the fields of the job."""

from pathlib import Path

from decode.eval.selftest.full.checkpoint import write_checkpoint
from decode.eval.selftest.full.job import Job
from decode.eval.selftest.full.serving import check_serving
from spec_common.console import run_command


def main(argv: list[str]) -> None:
    stage, folder, shapes, dtype = argv
    run_stage = {"checkpoint": write_checkpoint, "serving": check_serving}[stage]
    run_stage(Job(Path(folder), shapes, dtype))


if __name__ == "__main__":
    run_command(main)
