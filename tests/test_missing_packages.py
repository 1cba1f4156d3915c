"""A missing package disables only the feature that needs it, and the error names the package."""

import socket
import sys

import pytest
import torch

import trainer
from decode import InputError
from decode.cli import main
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading import loader
from spec_common.errors import is_installed
from trainer.data.generation.remote import RemoteReplyGenerator

RECIPE = "eagle3_smollm135m"


def test_a_folder_of_that_name_is_not_a_package(tmp_path, monkeypatch):
    (tmp_path / "left_behind").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert is_installed("torch") and not is_installed("left_behind") and not is_installed("nowhere")


@pytest.mark.parametrize(
    ("package", "keys"),
    [
        ("deepspeed", {"parallel.zero_stage": 1}),
        ("wandb", {"wandb.log_head": True}),
        ("datasets", {"data.path": "acme/chats"}),
    ],
)
def test_fit_names_what_a_key_needs(package, keys, llama_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install {package}"):
        trainer.fit(RECIPE, tmp_path, {"target.model": llama_folder, "head.draft_vocab_size": 200, **keys})


def test_a_reply_server_needs_httpx(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)
    with socket.create_server(("127.0.0.1", 0)) as own, pytest.raises(InputError, match="pip install httpx"):
        RemoteReplyGenerator(f"http://127.0.0.1:{own.getsockname()[1]}", None, llama.source, 1)


def test_an_adapter_needs_peft(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (tmp_path / "adapter_model.safetensors").touch()
    with pytest.raises(InputError, match="pip install peft"):
        ModelCheckpoint(llama_folder, adapter=str(tmp_path))


def test_selftest_needs_triton_and_loading_on_a_gpu_only_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(InputError, match="Install Triton"):
        main.main(["selftest", "--json", str(tmp_path / "a.json")])
    loader._check_kernels(torch.device("cuda"))
    assert "pip install triton" in caplog.text


def test_selftest_names_an_interpreter_that_cannot_loop(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr("decode.cli.selftest.version", {"triton": "3.6.0", "numpy": "2.10.1"}.get)
    with pytest.raises(InputError, match=r"numpy<2\.4"):
        main.main(["selftest", "--json", str(tmp_path / "a.json")])
