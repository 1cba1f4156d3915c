"""`LLM` and the commands start their own ranks or join torchrun's, and no rank outlives another."""

import ipaddress
import os
import signal
from contextlib import suppress

import httpx
import psutil
import pytest
import torch

from decode import LLM, InputError, NGramDecodingConfig, SamplingParams, SelfSpeculativeDecodingConfig
from decode.cli.main import main
from decode.core import hardware
from tests.support import tiny
from tests.support.gate import PATIENCE, gated, until
from tests.support.processes import started
from tests.support.serving import serving

PARAMS = SamplingParams(16, temperature=0.8, seed=3, ignore_eos=True)
PROMPT = [5, 9, 77]
# It has no `__main__` guard, like TensorRT-LLM's shortest examples.
SCRIPT = """
import sys
from decode import LLM, SamplingParams

def make():
    llm = LLM(sys.argv[1], dtype="float64", tensor_parallel_size=2)
    print("reply", llm.generate({prompt}, SamplingParams(16, 0.8, seed=3, ignore_eos=True)).outputs[0].token_ids)
    return llm

{ending}
"""


@pytest.fixture(scope="module")
def expected(llama):
    return tiny.decode(llama, None, [PROMPT], PARAMS)[0].reply


def followers_of(process):
    followers = []
    for child in process.children():
        with suppress(psutil.NoSuchProcess):  # The child of another test may be exiting.
            if "decode.parallel" in child.cmdline():
                followers.append(child)
    return followers


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_script(folder, ending):
    (folder / "script.py").write_text(SCRIPT.format(prompt=PROMPT, ending=ending))
    return folder / "script.py"


@pytest.mark.slow
def test_a_killed_rank_fails_the_requests_and_health_and_ends_the_server(
    llama_folder, head_folder, expected, monkeypatch
):
    options = {"dtype": "float64", "tensor_parallel_size": 2}
    with LLM(llama_folder, speculative_config=NGramDecodingConfig(), **options) as llm:
        (follower,) = followers_of(psutil.Process())
        listening = [link.laddr.ip for link in follower.net_connections() if link.status == psutil.CONN_LISTEN]
        assert listening and all(ipaddress.ip_address(address).is_loopback for address in listening)
        assert llm.generate(PROMPT, PARAMS).outputs[0].token_ids == expected
        for _ in range(2):  # The first head needs a new engine, and the second only replaces it.
            llm.load_head(head_folder)
            assert llm.generate(PROMPT, PARAMS).outputs[0].token_ids == expected
        with pytest.raises(InputError, match=r"If another LLM has it, call its shutdown\(\) first"):
            LLM(llama_folder, **options)

        monkeypatch.setattr("decode.server.launch.FAILING_SECONDS", float("inf"))
        with serving(llm) as (url, server), httpx.Client(base_url=url, trust_env=False) as client:
            assert client.get("/health").status_code == 200
            with gated(llm.engine_thread.engine) as iterations:  # The reply cannot end before the rank does.
                running = llm.generate_async(PROMPT, SamplingParams(300, ignore_eos=True), streaming=True)
                iterations.release(2)
                next(running)
                follower.kill()
                until(lambda: has_ended(follower))
            with pytest.raises(InputError, match="Rank 1 was killed by SIGKILL"):
                running.result(PATIENCE)
            health = client.get("/health")
            assert health.status_code == 503 and "rank has failed" in health.text
            monkeypatch.setattr("decode.server.launch.FAILING_SECONDS", 0)
            until(lambda: not server.servers[0].is_serving())
        with pytest.raises(InputError, match="Rank 1 was killed"):
            llm.generate(PROMPT, PARAMS)
    assert not torch.distributed.is_initialized() and not followers_of(psutil.Process())


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_leaves_no_rank_when_it_is_killed(llama_folder, expected, tmp_path):
    ending = "llm = make()\nsys.stdout.flush()\nimport os, signal\nos.kill(os.getpid(), signal.SIGSTOP)"
    with started(write_script(tmp_path, ending), llama_folder, TMPDIR=str(tmp_path)) as process:
        _, status = os.waitpid(process.pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status), process.finish()
        (follower,) = followers_of(psutil.Process(process.pid))
        process.send_signal(signal.SIGKILL)
        until(lambda: has_ended(follower))
        _, output = process.finish()
    assert output.count(f"reply {expected}") == 1 and "rank 0 was killed" in output
    assert not list(tmp_path.glob("headstart-ranks-*"))


@pytest.mark.slow
def test_under_torchrun_rank_0_runs_the_script_and_the_other_follows_each_llm(llama_folder, expected, tmp_path):
    script = write_script(tmp_path, "make().shutdown()\nllm = make()")
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    with started(*launcher, script, llama_folder) as process:
        status, output = process.finish()
    assert status == 0 and output.count(f"reply {expected}") == output.count("reply") == 2, output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 0}, "tensor_parallel_size is 0"),
        ({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, "cannot be combined"),
        ({"tensor_parallel_size": 2, "speculative_config": SelfSpeculativeDecodingConfig()}, "self-speculation"),
        ({"tensor_parallel_size": 2, "max_seq_len": 10**6}, "max_seq_len is 1000000"),
        ({"tensor_parallel_size": 7}, "cannot be split among 7"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(options, message, llama_folder, monkeypatch):
    monkeypatch.setattr("decode.parallel.ranks.LocalProcesses", None)
    with pytest.raises(InputError, match=message):
        LLM(llama_folder, **options)


@pytest.mark.parametrize("command", [["generate", "Hi"], ["serve", "--port=0"]])
def test_the_size_must_fit_the_gpus_and_torchrun(command, llama_folder, monkeypatch):
    arguments = [*command, f"--model={llama_folder}", "--tensor-parallel-size=4"]
    monkeypatch.setattr(hardware, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(InputError, match="needs a GPU for each of 4 ranks on this machine, which shows 2"):
        main(arguments)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="--tensor-parallel-size is 4, and torchrun has started 2"):
        main(arguments)
