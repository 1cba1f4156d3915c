"""Tests how recipes are layered, typed and checked."""

from dataclasses import replace

import pytest
import yaml

from decode import InputError
from heads import HEADS
from heads.models.mtp import MTPConfig
from trainer.cli.args import LEARN_KEYS
from trainer.cli.gen_help import key_help, learn_key_help
from trainer.cli.main import main
from trainer.config.loader import key_types, load_multi_head_config


def load_recipe(name, overrides):
    return load_multi_head_config(name, overrides).shared


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.yaml").write_text(text)
    return str(folder / f"{name}.yaml")


def test_a_recipe_builds_on_one_beside_it_or_on_a_shipped_one_of_its_own_name(tmp_path):
    shipped = load_recipe("eagle3_smollm135m", [])
    path = write(
        tmp_path,
        eagle3_smollm135m="{base: eagle3_smollm135m.yaml, train: {epochs: 9, lr: 0.5}}",
        mine="{base: eagle3_smollm135m.yaml, train: {lr: 0.25}}",
    )
    assert load_recipe(path, []) == replace(shipped, train=replace(shipped.train, epochs=9, lr=0.25))


def test_another_kind_keeps_only_the_keys_that_it_has(recipe_file):
    assert load_recipe(recipe_file, ["--head.kind", "mtp"]).head == MTPConfig(draft_vocab_size=200)


def test_a_later_layer_wins_and_within_one_the_head_s_own_key(tmp_path):
    path = write(
        tmp_path,
        several="""
            base: base/smollm135m.yaml
            train: {momentum: 0.1}
            heads:
              a: {base: medusa_smollm135m.yaml, train: {lr: 0.5}}
              b: {base: mtp_smollm135m.yaml, train: {momentum: 0.2}, tree: {tokens: 9}}
              c: {head: {kind: eagle}}
              d: {}
        """,
    )
    multi_head = load_multi_head_config(
        path, ["--tree.tokens", "20", "--heads.a.tree.tokens", "30", "--heads.c", "null"]
    )
    found = {name: (r.head.kind, r.train.momentum, r.tree.tokens) for name, r in multi_head.recipes.items()}
    assert found == {"a": ("medusa", 0.1, 30), "b": ("mtp", 0.2, 20), "d": ("eagle3", 0.1, 20)}
    assert multi_head.recipes["a"].train.lr == 0.5
    assert load_multi_head_config(write(tmp_path, saved=yaml.safe_dump(multi_head.as_dict()))) == multi_head


def test_a_head_added_later_keeps_what_the_run_changed_in_their_common_base(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("{base: compare_smollm135m.yaml, tree: {tokens: 20}}")
    multi_head = load_multi_head_config(str(path), ["--heads.new.base", "hydra_smollm135m"])
    assert multi_head.recipes["new"] == multi_head.recipes["hydra"]
    assert multi_head.recipes["new"].tree.tokens == 20


def test_a_new_base_replaces_the_old_one():
    recipes = load_multi_head_config("compare_smollm135m", ["--heads.dspark.base", "dflash_smollm135m"]).recipes
    assert recipes["dspark"] == recipes["dflash"]


@pytest.mark.parametrize("kind", HEADS)
def test_the_defaults_of_a_kind_fit_together(kind, tmp_path):
    path = write(tmp_path, minimal=f"{{target: {{model: m}}, data: {{chats: 99}}, head: {{kind: {kind}}}}}")
    recipe = load_recipe(path, ["--head.model=small"] if kind == "draft_model" else [])
    assert recipe.tree.depth == min(6, recipe.head.max_depth or 6)


def test_the_comparison_has_every_kind_as_its_own_recipe_has_it():
    recipes = load_multi_head_config("compare_smollm135m").recipes
    assert {recipe.head.kind for recipe in recipes.values()} == set(HEADS) - {"draft_model"}
    del recipes["eagle3"]  # Its own recipe is the quick start, which is tuned further than the others.
    for name, recipe in recipes.items():
        alone = load_recipe(f"{name}_smollm135m", [])
        assert (recipe.head, recipe.loss, recipe.depth) == (alone.head, alone.loss, alone.depth)


def test_overrides_are_typed_and_leave_the_other_keys(recipe_file):
    overrides = ["--train.lr", "1e-4", "--head.taps=[0,2,4]", "--data.path", "a.jsonl", "--data.chats", "null"]
    recipe = load_recipe(recipe_file, overrides)
    assert (recipe.train.lr, recipe.head.taps, recipe.data.chats) == (1e-4, [0, 2, 4], None)
    assert (recipe.train.epochs, recipe.head.draft_vocab_size, recipe.train.accumulate) == (2, 200, 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--train.epoch 3", "train.epoch, in the command line, is not a recipe key. Did you mean train.epochs"),
        ("--lr 3", "Did you mean train.lr"),
        ("--train.epochs many", "train.epochs"),
        ("--train.epochs 0", "train.epochs is 0"),
        ("--head.kind other", "head.kind"),
        ("--tree.depth 65", "longer than the 64"),
        ("--data.chats null", "There is no data"),
        ("--data.replies data", "Set data.path"),
        ("--data.max_length 999", "would not fit train.batch_tokens"),
        ("--validation.prompts 24", "nothing to train on"),
        ("stray", "stray"),
        ("--train.lr", "without a value"),
        ("--train.lr --seed 1", "without a value"),
        ("--head.blocks 2", "a key of medusa and hydra heads, not of eagle3"),
        ("--head.kind medusa", "drafts 4 tokens and trains them all, but train.depth is 3"),
        ("--head.kind hydra --head.depth 2", "drafts 2 tokens, and tree.depth is 3"),
        ("--head.kind dflash --head.block_size 1", "head.block_size is 1. Set it to a whole number of at least 2"),
        ("--loss.kl 0", "nothing would be learnt"),
        ("--loss.tv -1", "loss.tv is -1"),
        ("--heads.a.base mtp_smollm135m", "needs a recipe with `heads`"),
    ],
)
def test_a_bad_override_is_named(overrides, message, recipe_file):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe_file, overrides.split())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("--heads.medussa.train.lr 1", r"none of the heads so far \(medusa, hydra"),
        ("--heads.medussa null", "none of the heads so far"),
        ("--heads.a/b.head.kind mtp", "does not name a head"),
        ("--heads.MTP.head.kind mtp", "only in case"),
        ("--heads.mtp.train.epochs 3", "For the head mtp: heads.mtp.train.epochs.* cannot be set for a single"),
        ("--heads.a.base compare_smollm135m", "a recipe of several heads"),
        ("--heads.a.base typo.yaml", "train.lrr, in typo.yaml, is not a recipe key"),
    ],
)
def test_a_bad_override_of_several_heads_is_named(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, typo="train: {lrr: 1}")
    with pytest.raises(InputError, match=message):
        load_multi_head_config("compare_smollm135m", overrides.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no recipe .*eagle3_smollm135m.yaml"),
        ("", "holds no keys"),
        ("base: r.yaml", "its own base"),
        ("base: [a, b]", "name or path of one recipe"),
        ("heads: [medusa]", "does not name a head"),
        ("heads: {a: medusa}", "heads.a.base"),
        ("loss: {kl: null, ce: 1}", "loss.kl, in .* is empty"),
        ("a: [", "line 1, is not valid YAML"),
        ("train:\n  lr: 1\n  lr: 2", "line 3, is not valid YAML: lr is set twice"),
        ("a: &a {b: *a}", "nested more than"),
        ("data: {mix: [{weight: 1}]}", "has an entry with weight. Give it path"),
        ("train: {epochs: 1.5}", "is '1.5'. Set it to a whole number"),
        ("train: {lr: 1}\ntrain.lr: 2", "sets train.lr twice"),
        ("trian: {epochs: 1}", r"trian.epochs, in .*r.yaml, is not a recipe key"),
        ("data: {chats: 99}", "target.model is not set"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "r.yaml"), [])


def test_help_explains_every_key_as_its_dataclass_does(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = capsys.readouterr().out
    assert key_help() in text, "run `make keys`"
    assert learn_key_help() == LEARN_KEYS.read_text(), "run `make keys`"
    assert all(f"--{key}: " in text for kind in HEADS for key in key_types(kind)) and "Passes over the data." in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_recipe_is_read_as_people_save_it(encoding, tmp_path):
    text = "# Résumé\r\nBase: eagle3_smollm135m.yaml\r\n\r\nTrain:\r\n  LR: 1e-4\r\ndata:\r\n  chats: 1e3\r\nloss:\r\n"
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    assert load_recipe(str(tmp_path / "r.yaml"), []) == load_recipe(
        "eagle3_smollm135m", {"train.lr": 0.0001, "data.chats": 1000}
    )


def test_another_model_or_data_set_drops_what_described_the_last():
    recipe = load_recipe("dflash_qwen3_8b", ["--target.model", "acme/small", "--data.path", "logs.csv"])
    assert (recipe.head.taps, recipe.head.mask_token_id, recipe.data.split, recipe.data.chats) == (
        None,
        None,
        "train",
        None,
    )
    same = ["--target.model", "Qwen/Qwen3-8B", "--data.path", "HuggingFaceH4/ultrachat_200k"]
    assert load_recipe("dflash_qwen3_8b", same) == load_recipe("dflash_qwen3_8b", [])
    assert load_recipe("dflash_qwen3_8b", ["--data.path", "null"]).data.chats == 50000


def test_yaml_changes_no_number_and_no_name(tmp_path):
    (tmp_path / "r.yaml").write_text("base: eagle3_smollm135m.yaml\nseed: 010\ndata: {path: 1.10}\nwandb: {name: 1:30}")
    recipe = load_multi_head_config(str(tmp_path / "r.yaml")).shared
    assert (recipe.seed, recipe.data.path, recipe.wandb.name) == (10, "1.10", "1:30")
