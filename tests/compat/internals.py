"""Holds the only internal names that the compatibility tests import. When a module moves, change it here."""

import decode.cli.args
import decode.cli.main
import trainer.cli.args
import trainer.cli.main
from decode.server.app import Service
from decode.server.config import Settings
from heads import HEADS
from trainer.config.data_config import SourceConfig
from trainer.config.schema import Recipe


def parsers():
    """Returns the argument parser of each `python -m` program."""
    return {"decode": decode.cli.args.build_parser(), "trainer": trainer.cli.args.build_parser()}


def run_command(program, *arguments):
    """Runs `python -m PROGRAM ARGUMENTS` in this process."""
    main = {"decode": decode.cli.main.main, "trainer": trainer.cli.main.main}[program]
    main([str(argument) for argument in arguments])


def server_app(llm, model_name):
    """Returns the ASGI app that `serve` would run for this LLM."""
    return Service(llm.engine_thread, Settings(model_name)).app()


def recipe_class():
    return Recipe


def mix_entry_class():
    """Returns the class of one entry of `data.mix`."""
    return SourceConfig


def head_config_classes():
    """Returns the class of a recipe's `head` section, for each value of `head.kind`."""
    return {kind: config for kind, (config, _) in HEADS.items()}
