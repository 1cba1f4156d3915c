from decode.console import run_command
from trainer.cli import main

if __name__ == "__main__":
    run_command(main)
