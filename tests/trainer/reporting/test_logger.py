"""Tests that wandb's own settings decide where a run goes. The only server is a mock on localhost."""

import os
from base64 import b64encode
from urllib.parse import urlparse

import pytest

from spec_common.wandb_run import logged_in
from tests.support.wandb_file import charts
from tests.support.wandb_server import serve_wandb
from trainer.config.loader import load_multi_head_config
from trainer.reporting.logger import open_logger, run_id

KEY = "a" * 40


@pytest.fixture
def wandb():
    pytest.importorskip("wandb.sdk")
    return pytest.importorskip("wandb")


@pytest.fixture
def server(wandb, tmp_path, monkeypatch):
    """Sets up a user who has never run wandb. The stand-in is also the proxy, so no request can go elsewhere."""
    wandb.teardown()
    for name in list(os.environ):
        if name.startswith("WANDB_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    with serve_wandb() as server:
        variables = {
            "NETRC": tmp_path / "netrc",
            **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"), tmp_path / "home"),
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"), server.url),
            **dict.fromkeys(("WANDB_X_DISABLE_STATS", "WANDB_X_DISABLE_META", "WANDB_X_DISABLE_MACHINE_INFO"), "true"),
            "NO_PROXY": "127.0.0.1",
            "WANDB_ERROR_REPORTING": "false",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        yield server
        wandb.teardown()
    assert [path for path, *_ in server.requests if not path.startswith("/")] == []


@pytest.fixture
def command(wandb, server):
    """Runs one of wandb's own commands, and then forgets all that is not on disk, as a new process would."""
    from click.testing import CliRunner
    from wandb.cli.cli import cli

    def run(*words):
        result = CliRunner().invoke(cli, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        wandb.teardown()
        server.requests.clear()

    return run


def log_a_loss(recipe_file, folder):
    with open_logger(load_multi_head_config(recipe_file), folder, folder / "metrics.jsonl", resume=False) as opened:
        opened.log({"train/loss": 1.25}, step=1)


def test_a_run_goes_live_to_the_host_of_the_login(command, server, recipe_file, tmp_path, capsys):
    command("login", "--host", server.url, KEY)
    log_a_loss(recipe_file, tmp_path / "run")
    streamed = [(key, body) for path, key, body in server.requests if path.endswith("/file_stream")]
    assert any(b"train/loss" in body and b"1.25" in body for _, body in streamed)
    assert {key for key, _ in streamed} == {f"Basic {b64encode(f'api:{KEY}'.encode()).decode()}"}
    assert f"W&B: {server.url}/me/headstart/runs/" in capsys.readouterr().err


@pytest.mark.parametrize(("word", "recorded"), [("offline", [1.25]), ("disabled", None)])
def test_wandb_offline_sends_nothing_despite_a_login(word, recorded, wandb, command, server, recipe_file, tmp_path):
    command("login", "--host", server.url, KEY)
    command(word)
    log_a_loss(recipe_file, tmp_path / "run")
    wandb.teardown()
    assert server.requests == []
    assert charts(tmp_path / "run").get("train/loss") == recorded


def test_a_login_counts_only_for_its_own_host(wandb, server, tmp_path):
    """No run is started, and no request is made."""
    default_host = urlparse(wandb.Settings().base_url).netloc
    for host, expected in [("other.example", False), (default_host, True), ("api.wandb.ai", True)]:
        (tmp_path / "netrc").write_text(f"machine {host} login user password {KEY}")
        assert logged_in() == expected
        wandb.teardown()
    assert server.requests == []


@pytest.mark.parametrize("damage", [b"", b" \n", b"\0\0\0\0", b"\xff\xfe", b"a/b", b"a\nb", b"a" * 129])
def test_a_damaged_id_is_recovered_from_the_recorded_run_or_made_anew(damage, tmp_path):
    first = run_id(tmp_path, resume=False)
    assert run_id(tmp_path, resume=True) == first

    (tmp_path / "wandb/id").write_bytes(damage)
    second = run_id(tmp_path, resume=True)
    assert second.isalnum() and len(second) == len(first) and second != first

    (tmp_path / "wandb/id").write_bytes(damage)
    recorded = tmp_path / f"wandb/offline-run-20250101_120000-{second}"
    recorded.mkdir()
    (recorded / f"run-{second}.wandb").touch()
    assert run_id(tmp_path, resume=True) == second == (tmp_path / "wandb/id").read_text()
