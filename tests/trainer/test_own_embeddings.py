"""Tests a warm start from a head that came with embeddings of its own."""

from dataclasses import replace

import pytest
import torch

from decode import InputError
from heads.formats.load import load_head
from tests.support import exports, learning, tiny
from trainer.cli import main
from trainer.training.head_init import first_head


@pytest.fixture(scope="module")
def target(llama_folder):
    return tiny.load(llama_folder, "float32")


def publish(folder, target, kind):
    """Saves a head whose embeddings are the target's in reverse order, and returns them."""
    table = target.embed.weight.detach().flip(0)
    exports.export(folder, target, "speculators", kind, as_published=True)
    exports.edit_tensors(folder, lambda tensors: tensors.update({"embed_tokens.weight": table}))
    return table


def start(target, kind, warm_start, keeps):
    (recipe,) = learning.module_for(target).recipes.values()
    head = tiny.head_config(kind, keep_embeddings=keeps)
    recipe = replace(
        recipe, head=head, train=replace(recipe.train, depth=None, warm_start=warm_start and str(warm_start))
    )
    return first_head(recipe, target.source.spec)


def test_a_run_saves_the_embeddings_that_it_was_asked_to_keep(recipe_file, target, tmp_path):
    table = publish(tmp_path / "published", target, "eagle3")
    flags = [f"--train.warm_start={tmp_path / 'published'}", "--head.keep_embeddings=true"]
    main.main(["fit", "--recipe", recipe_file, *flags, f"--output={tmp_path / 'run'}"])
    assert torch.equal(load_head(tmp_path / "run").head.embed_tokens, table)
    assert torch.equal(start(target, "eagle3", tmp_path / "run", keeps=True).embed_tokens, table)
    assert start(target, "eagle3", tmp_path / "run", keeps=False).embed_tokens is None


def test_dflash_trains_with_the_mask_of_its_own_embeddings(target, tmp_path):
    table = publish(tmp_path, target, "dflash")
    for keeps, expected in ((True, table), (False, target.embed.weight)):
        head = start(target, "dflash", tmp_path, keeps)
        head.copy_embeddings(target.embed)
        assert torch.equal(head.mask_embedding, expected[7])


def test_there_must_be_embeddings_to_keep(target, tmp_path):
    for warm_start, message in ((None, "train.warm_start"), (tiny.save_head(tmp_path, target), "no embeddings")):
        with pytest.raises(InputError, match=message):
            start(target, "eagle3", warm_start, keeps=True)
