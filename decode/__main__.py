from decode.cli import main
from decode.console import run_command

if __name__ == "__main__":
    run_command(main)
