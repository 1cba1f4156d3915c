import pytest

from decode import InputError
from trainer.cli import SHIPPED, load_recipe, main


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_recipe_loads_by_bare_name_from_any_folder(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_recipe(path.name, []) == load_recipe(path.stem, []) == load_recipe(str(path), [])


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
    ],
)
def test_a_bad_override_is_named(overrides, message, recipe_file):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe_file, overrides.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no recipe .*eagle3_smollm135m.yaml"),
        ("", "holds no keys"),
        ("a: [", "not valid YAML"),
        ("trian: {epochs: 1}", r"trian.epochs, in .*r.yaml, is not a recipe key"),
        ("data: {chats: 99}", "target.model is not set"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    if content is not None:
        (tmp_path / "r.yaml").write_text(content)
    with pytest.raises(InputError, match=message):
        load_recipe(str(tmp_path / "r.yaml"), [])


def test_help_explains_the_keys(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "--train.epochs" in text and "Passes over the data." in text and "CONFIG" not in text
