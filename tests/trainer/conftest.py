"""Provides the tiny recipe that the trainer's tests share."""

import pytest
import yaml


@pytest.fixture(scope="session")
def recipe_file(llama_folder, tmp_path_factory):
    values = {
        "target": {"model": str(llama_folder)},
        "head": {"taps": [1, 3, 5], "draft_vocab_size": 200},
        "tree": {"depth": 3, "top_k": 3, "tokens": 9},
        "data": {"chats": 24, "max_length": 96, "max_prompt_tokens": 8, "max_reply_tokens": 16},
        "train": {"epochs": 2, "batch_tokens": 256, "depth": 3, "lr": "1e-2", "checkpoint_steps": 3},
        "validation": {"prompts": 4, "max_tokens": 16, "times": 2},
    }
    path = tmp_path_factory.mktemp("recipe") / "tiny.yaml"
    path.write_text(yaml.safe_dump(values))
    return str(path)
