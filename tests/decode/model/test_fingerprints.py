"""Targets are told apart by the hashes of their tokens and their weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from decode import LLM, HeadDecodingConfig, InputError, SamplingParams
from decode.model.checkpoint import ModelCheckpoint
from heads.formats.native import SavedHead
from heads.weights import hash_weights
from tests.support import tiny


def test_two_swapped_token_ids_are_refused(llama_folder, head_folder, tmp_path):
    path = shutil.copytree(llama_folder, tmp_path / "model") / "tokenizer.json"
    path.write_text(path.read_text().replace('"word1"', "\0").replace('"word2"', '"word1"').replace("\0", '"word2"'))
    with pytest.raises(InputError, match="another vocabulary"):
        LLM(path.parent, speculative_config=HeadDecodingConfig(speculative_model=head_folder))


@pytest.mark.parametrize("options", [{"kind": "eagle"}, {"kind": "dflash", "markov_rank": 4}], ids=str)
def test_vocabulary_padding_passes_either_way(options, llama, tmp_path):
    padded = tiny.load(tiny.save_model(tmp_path / "padded", vocab_size=600))
    params = SamplingParams(12, temperature=1, seed=0, ignore_eos=True)
    for trained, served in ((llama, padded), (padded, llama)):
        head = tiny.head(trained, draft_vocab_size=None, **options)
        SavedHead(head, trained.weights_hash, {"depth": 2, "top_k": 3, "tokens": 6}).save(tmp_path / "head")
        drafter = HeadDecodingConfig(speculative_model=tmp_path / "head").build(served.source.spec)
        drafted, plain = (tiny.decode(served, each, tiny.PROMPTS[:2], params) for each in (drafter, None))
        assert [r.tokens for r in drafted] == [r.tokens for r in plain]


def test_the_hash_is_of_the_values_however_they_are_stored(llama, llama_folder, tmp_path):
    llama.source.load_model().save_pretrained(tmp_path / "shards", max_shard_size="500KB")  # in float64
    shutil.copytree(llama_folder, tmp_path / "pickle", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(llama_folder / "model.safetensors"), tmp_path / "pickle/pytorch_model.bin")
    tiny.tokenizer().save_pretrained(tmp_path / "shards")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    sources = [
        ModelCheckpoint(tmp_path / "shards"),
        ModelCheckpoint(tmp_path / "pickle"),
        ModelCheckpoint(llama_folder, "float16"),
    ]
    assert {source.weights_hash for source in sources} == {llama.weights_hash}


def test_the_hash_is_the_same_in_every_process_and_release(tmp_path):
    """Saved heads and data shards hold it."""
    torch.save({"b": torch.arange(20_000.0).bfloat16(), "a": torch.tensor(3, dtype=torch.int8)}, tmp_path / "w.bin")
    assert hash_weights([tmp_path / "w.bin"], sample=True) == "b2f549d2d1c974dc"
