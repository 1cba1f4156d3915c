"""The heads, exports, datastore and tuned trees that a release stored still draft as they did in that release."""

import json
import platform
import re
from pathlib import Path

import pytest
import torch

from decode import HeadDecodingConfig, RESTDecodingConfig
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.native import SavedHead
from tests.compat import releases
from trainer.config.loader import load_multi_head_config
from trainer.training.head_init import first_head

pytestmark = pytest.mark.usefixtures("in_a_copy")


def assert_drafts_as_recorded(config, recorded, name):
    result = releases.generate(config, recorded["prompts"])
    assert result["token_ids"] == recorded["token_ids"]
    assert result["texts"] == recorded["texts"]
    assert result["acceptance_length"] == pytest.approx(recorded["acceptance_lengths"][name])


def cpu_name_in_format_1():
    """Spells out the key of this machine in a tuning.json of format 1, since users' files hold exactly this."""
    cpuinfo = Path("/proc/cpuinfo")
    models = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    model = models[0] if models else platform.machine()
    return f"{model}, {torch.get_num_threads()} threads"


def move_tuning_to(device_name):
    path = Path("tuned_head/tuning.json")
    tuning = releases.read_json(path)
    (trees,) = tuning["devices"].values()
    tuning["devices"] = {device_name: trees}
    path.write_text(json.dumps(tuning))


@pytest.mark.parametrize("kind", releases.HEAD_KINDS)
def test_a_head_gives_the_recorded_text_and_acceptance_length(kind, recorded):
    assert_drafts_as_recorded(HeadDecodingConfig(speculative_model=releases.head_path(kind)), recorded, kind)


@pytest.mark.parametrize(("kind", "format_name"), releases.EXPORTS)
def test_an_export_drafts_like_its_head(kind, format_name, recorded):
    config = HeadDecodingConfig(speculative_model=releases.export_path(kind, format_name))
    assert_drafts_as_recorded(config, recorded, kind)


def test_the_datastore_drafts(recorded):
    assert_drafts_as_recorded(RESTDecodingConfig(datastore="datastore"), recorded, "datastore")


def test_the_tree_tuned_for_this_device_is_used(recorded):
    move_tuning_to(cpu_name_in_format_1())
    assert_drafts_as_recorded(HeadDecodingConfig(speculative_model="tuned_head"), recorded, "tuned_head")


def test_a_tree_tuned_for_another_device_is_not_used(recorded):
    move_tuning_to("another device")
    assert_drafts_as_recorded(HeadDecodingConfig(speculative_model="tuned_head"), recorded, "eagle3")


def test_the_quick_start_continues_a_released_head(release, monkeypatch):
    monkeypatch.chdir(release)
    keys = {"target.model": releases.TARGET, "train.warm_start": releases.head_path("eagle3")}
    recipe = load_multi_head_config("eagle3_smollm135m.yaml", keys).shared
    head = first_head(recipe, ModelCheckpoint(releases.TARGET).spec)
    assert head.config == SavedHead.load(releases.head_path("eagle3")).head.config
