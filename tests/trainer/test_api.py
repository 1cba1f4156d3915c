"""Tests training from Python, and the report that a run writes."""

import csv
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from html import unescape

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import trainer
from decode import InputError
from heads.formats.native import SavedHead
from tests.support import tiny
from tests.support.chats import write

MARKUP = "<script>alert(1)</script>\x1b"
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    rows = [{"prompt": f"{MARKUP}{n}", "category": ("<b>", "two")[n % 2]} for n in range(24)]
    return {"data": {"path": write(tmp_path_factory.mktemp("data") / "a.jsonl", rows)}, "train.epochs": 6}


@pytest.fixture(scope="module")
def head(recipe_file, overrides, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)  # as if it were not installed
        with ThreadPoolExecutor(1) as thread:  # which may set no signal handler
            return thread.submit(trainer.fit, recipe_file, tmp_path_factory.mktemp("run"), overrides).result()


def test_the_report_stands_alone_and_users_text_stays_text(head):
    page = (head.parent / "report.html").read_text()
    assert f"{SavedHead.load(head).training['acceptance_length']:.3f}" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 2
    assert all(part in page for part in ("By depth", "<th>_b_</th>", "Speed-up")) and page.count("<mark>") > 1
    assert "<script" not in page and "\x1b" not in page and MARKUP[:-1] in unescape(page)


def test_the_module_learns_the_same_in_a_users_own_trainer(head, recipe_file, overrides, tmp_path):
    def train(**options):
        module = trainer.prepare(recipe_file, tmp_path, overrides, resume=True)
        keep = ModelCheckpoint(tmp_path, save_last=True, every_n_train_steps=1)
        resume = options.pop("ckpt_path", None)
        loop = L.Trainer(
            logger=CSVLogger(tmp_path, version=0), callbacks=[keep], log_every_n_steps=1, **QUIET, **options
        )
        loop.fit(module, ckpt_path=resume)

    train(max_steps=5)
    train(max_epochs=9, ckpt_path=tmp_path / "last.ckpt")
    found, expected = (SavedHead.load(folder).head.state_dict() for folder in (tmp_path, head))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    columns = next(csv.reader((tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()))
    assert {"train/loss", "val/acceptance_length"} <= set(columns)


def test_a_trainer_that_contradicts_the_recipe_is_refused(recipe_file, tmp_path):
    module = trainer.prepare(recipe_file, tmp_path)
    for options, message in (
        ({"accumulate_grad_batches": 2}, "accumulate is 1"),
        ({"gradient_clip_val": 1}, "clipping"),
    ):
        with pytest.raises(InputError, match=message):
            L.Trainer(barebones=True, accelerator="cpu", max_epochs=1, **options).fit(module)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_the_8b_recipe_fits_itself_to_another_model_and_plain_text(family, tmp_path):
    model = tiny.save_model(tmp_path / "model", family, template=None, num_hidden_layers=4)
    texts = write(tmp_path / "a.jsonl", [{"text": f"Text {n} says that rain fell."} for n in range(12)])
    short = {"validation": {"prompts": 2, "times": 1, "max_tokens": 6}, "train.epochs": 1}
    saved = SavedHead.load(
        trainer.fit("eagle3_llama8b.yaml", tmp_path / "run", {"target.model": model, "data.path": texts} | short)
    )
    assert (saved.head.taps, len(saved.head.d2t)) == ([1, 2, 3], tiny.VOCAB_SIZE)
