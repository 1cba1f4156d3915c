"""A quantised target's own MTP module is read, and heads are trained on such a target."""

import pytest
import torch

from decode import LLM, HeadDecodingConfig, InputError, MTPDecodingConfig, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.mtp_checkpoint import save_checkpoint
from tests.support import deepseek, quantised, tiny
from tests.support.quantised_kernels import imitate_gpu
from trainer.cli import main


def released(folder):
    return MTPDecodingConfig().build(ModelCheckpoint(folder).spec).head


def test_a_module_in_nvfp4_is_read_and_is_not_written_back(tmp_path):
    folder = deepseek.save(tmp_path / "model")
    twin = quantised.as_modelopt(folder, "NVFP4", skip=["self_attn"])
    found, expected = (released(each).layer.stock.mlp.experts.gate_up_proj for each in (folder, twin))
    assert torch.equal(found, expected.bfloat16())
    with pytest.raises(InputError, match="is stored in NVFP4, and we write only"):
        save_checkpoint(released(folder), tmp_path)


@pytest.mark.slow
def test_a_head_is_trained_on_a_target_that_stays_quantised(tmp_path, monkeypatch, caplog):
    imitate_gpu(monkeypatch, (9, 0))
    folder = tiny.save_model(tmp_path / "model", num_hidden_layers=2)
    quantised.as_modelopt(folder, "FP8")
    small = {
        **{"target.model": folder, "target.dtype": "bfloat16", "head.taps": "[0,1]", "head.draft_vocab_size": 200},
        **{"data.chats": 12, "data.max_length": 64, "data.max_prompt_tokens": 4, "data.max_reply_tokens": 8},
        **{"train.batch_tokens": 256, "train.epochs": 2, "data.path": "null", "data.split": "train"},
        **{"validation.prompts": 2, "validation.max_tokens": 4, "validation.times": 1, "output": tmp_path / "run"},
    }
    main.main(["fit", "--recipe", "eagle3_smollm135m.yaml", *(f"--{key}={value}" for key, value in small.items())])
    assert "expanded" not in caplog.text
    head = HeadDecodingConfig(speculative_model=tmp_path / "run")
    replies = [LLM(folder, speculative_config=each).generate([5, 6], SamplingParams(6)) for each in (head, None)]
    assert replies[0].outputs == replies[1].outputs
    assert "other weights" not in caplog.text
