import subprocess
import sys

from decode import SamplingParams
from decode.cli import main
from tests import tiny


def test_generate_streams_the_same_reply_with_any_drafter(llama, llama_folder, head_folder, capsys):
    prompt = llama.source.chat_ids([{"role": "user", "content": "[bold]Hi"}])
    (expected,) = tiny.decode(llama, None, [prompt], SamplingParams(40, 0.7, seed=5))
    for drafter in ([], ["--drafter", f"{head_folder}+ngram", "--draft-tokens", "5"]):
        options = ["--dtype", "float64", "--max-tokens", "40", "--temperature", "0.7", "--seed", "5", *drafter]
        main(["generate", "--model", str(llama_folder), *options, "[bold]Hi"])
        assert capsys.readouterr().out == expected.text + "\n"


def test_an_error_is_one_line_without_a_traceback(llama_folder):
    command = [sys.executable, "-m", "decode", "generate", "--model", llama_folder, "a" * 400]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: The prompt has") and result.stderr.count("\n") == 1
