"""Tests what must hold for every pair of engine and head."""

import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from decode import InputError, SamplingParams
from decode.drafters.registry import build_drafter, parse_drafter
from heads.formats import mappings
from heads.formats.export import ExportMismatchError, drafts_more_tokens, write_head
from heads.formats.load import load_head
from heads.layers import Attention
from tests.support import exports, tiny
from tests.support.exports import PAIRS, edit_config, edit_tensors, export, logits, read_config, read_tensors
from trainer.config.loader import load_multi_head_config
from trainer.training.head_init import first_head

every_pair = pytest.mark.parametrize(("engine", "method"), PAIRS)
with_taps = pytest.mark.parametrize(
    ("engine", "method"), [pair for pair in PAIRS if "taps" in exports.OPTIONS[pair[1]]]
)
WITH_ROPE = [pair for pair in PAIRS if pair[1] not in ("medusa", "hydra")]
ROPES = {
    "default": {"rope_theta": 123456.0},
    "llama3": {"rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"rope_theta": 1e6, "factor": 4.0},
}
TAP_KEYS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "target_layer_ids")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return exports.save_target(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def targets_by_rope(tmp_path_factory):
    def target_with(kind):
        scaled = {} if kind == "default" else {"original_max_position_embeddings": 80}
        rope = {"rope_type": kind, **ROPES[kind], **scaled}
        return exports.save_target(tmp_path_factory.mktemp(kind), rope_parameters=rope)

    return {kind: target_with(kind) for kind in ROPES}


@every_pair
@pytest.mark.parametrize("draft_vocab_size", [200, None])
def test_a_head_comes_back_bit_for_bit(engine, method, draft_vocab_size, target, tmp_path):
    head = export(tmp_path, target, engine, method, draft_vocab_size=draft_vocab_size)
    reloaded = load_head(tmp_path, target.source.spec)
    assert (reloaded.head.config, reloaded.target_weights_hash) == (head.config, target.weights_hash)
    torch.testing.assert_close(reloaded.head.state_dict(), head.state_dict(), atol=0, rtol=0)
    assert torch.equal(logits(reloaded.head, target), logits(head, target))


@every_pair
def test_what_the_engine_reads_drafts_as_the_head_does(engine, method, target, tmp_path):
    head = export(tmp_path, target, engine, method, as_published=True)
    wanted = logits(head, target)
    found = logits(load_head(tmp_path, target.source.spec).head, target)
    # A copy of the target's output matrix is rounded to the head's bfloat16.
    torch.testing.assert_close(found[:, :, head.token_ids], wanted[:, :, head.token_ids], atol=0.1, rtol=0)
    assert torch.isin(found.argmax(dim=2), head.token_ids).all() != drafts_more_tokens(head, engine)


@every_pair
def test_it_decodes_as_published_far_past_any_training_length(engine, method, target, tmp_path):
    export(tmp_path, target, engine, method, as_published=True)
    edit_config(tmp_path, lambda config: config.update(max_position_embeddings=32))
    drafter = build_drafter(parse_drafter(str(tmp_path), 3), target.source.spec)
    prompt = list(range(5, 250))
    params = SamplingParams(12, ignore_eos=True)
    plain, drafted = (tiny.decode(target, one, [prompt], params)[0] for one in (None, drafter))
    assert drafted.reply == plain.reply and drafted.acceptance.drafted


@every_pair
def test_a_missing_extra_or_misshapen_tensor_is_named(engine, method, target, tmp_path):
    export(tmp_path, target, engine, method)
    first, second = sorted(name for name in read_tensors(tmp_path) if name.endswith("weight"))[-2:]

    def damage(tensors):
        del tensors[first]
        tensors[second] = torch.ones(3)
        tensors["extra"] = torch.ones(1)

    edit_tensors(tmp_path, damage)
    with pytest.raises(InputError) as refusal:
        load_head(tmp_path, target.source.spec)
    assert all(part in str(refusal.value) for part in (f"{first} is missing", f"{second} is [3]", "extra is unknown"))


def test_an_export_that_comes_back_changed_is_not_reported_done(target, tmp_path, monkeypatch):
    keys_without_taps = [key for key in mappings.EAGLE3.keys if key.ours != "taps"]
    monkeypatch.setitem(mappings.EAGLE3.__dict__, "keys", keys_without_taps)
    with pytest.raises(ExportMismatchError, match="taps"):
        export(tmp_path, target, "vllm", "eagle3")


@with_taps
def test_taps_are_the_inputs_of_those_layers_after_a_round_trip(engine, method, target, tmp_path):
    head = export(tmp_path, target, engine, method, as_published=True, taps=[1, 4, 7])
    taps = load_head(tmp_path, target.source.spec).head.taps
    model = target.source.load_model()
    hooked = {}
    for tap in head.taps:
        model.model.layers[tap - 1].register_forward_hook(lambda *seen, tap=tap: hooked.update({tap: seen[2][0]}))
    model(exports.TEXT[None])
    torch.testing.assert_close(target.read(exports.TEXT, [len(exports.TEXT)], taps), hooked, atol=1e-3, rtol=1e-3)


@with_taps
@pytest.mark.parametrize(("taps", "message"), [([2, 2, 3], "each layer once"), ([2, 3, 40], "includes 4[01]")])
def test_repeated_taps_and_taps_out_of_range_fail_by_name(engine, method, taps, message, target, tmp_path):
    def change(config):
        for section in (config, config.get("dflash_config", {})):
            section.update({key: taps for key in TAP_KEYS if key in section})

    export(tmp_path, target, engine, method)
    edit_config(tmp_path, change)
    with pytest.raises(InputError, match=message):
        load_head(tmp_path)


@every_pair
def test_a_wrong_or_missing_vocabulary_map_is_refused(engine, method, target, tmp_path):
    head = export(tmp_path, target, engine, method, as_published=True)
    if "d2t" not in read_tensors(tmp_path):
        assert len(load_head(tmp_path, target.source.spec).head.d2t) == tiny.VOCAB_SIZE
        return
    for damage, message in (
        (lambda tensors: tensors.update(d2t=head.token_ids), "offsets"),
        (lambda tensors: tensors["d2t"].zero_(), "d2t and t2d name different"),
        (lambda tensors: tensors.pop("d2t"), "d2t is missing"),
    ):
        edit_tensors(tmp_path, damage)
        with pytest.raises(InputError, match=message):
            load_head(tmp_path, target.source.spec)


@every_pair
@pytest.mark.parametrize("as_published", [False, True])
def test_a_warm_start_keeps_the_map_and_the_logits(engine, method, as_published, target, tmp_path):
    export(tmp_path / "head", target, engine, method, as_published)
    keys = f"{{target: {{model: x}}, data: {{chats: 99}}, head: {{kind: {exports.OPTIONS[method]['kind']}}}}}"
    (tmp_path / "recipe.yaml").write_text(keys)
    recipe = load_multi_head_config(str(tmp_path / "recipe.yaml"), [f"--train.warm_start={tmp_path / 'head'}"]).shared
    started = first_head(recipe, target.source.spec)
    earlier = load_head(tmp_path / "head", target.source.spec).head
    assert torch.equal(started.d2t, earlier.d2t) and torch.equal(logits(started, target), logits(earlier, target))


@pytest.mark.parametrize(("engine", "method"), WITH_ROPE)
@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize("dropped", [["rope_parameters"], ["rope_theta", "rope_scaling"]])
def test_rope_matches_transformers_with_the_keys_of_version_4_or_5(
    engine, method, kind, dropped, targets_by_rope, tmp_path
):
    target = targets_by_rope[kind]
    if engine == "eagle" and kind != "default":
        with pytest.raises(InputError, match=f"no {kind} rope"):
            export(tmp_path, target, engine, method)
        return
    export(tmp_path, target, engine, method, as_published=True)

    def drop_keys(config):
        for key in dropped:
            config.get("transformer_layer_config", config).pop(key, None)

    edit_config(tmp_path, drop_keys)
    head = load_head(tmp_path, target.source.spec).head
    config = read_config(tmp_path)
    ropes = [module.rope for module in head.modules() if isinstance(module, Attention)]
    if engine != "hydra":  # Hydra's layer uses the target's config
        ropes.append(LlamaRotaryEmbedding(LlamaConfig.from_dict(config.get("transformer_layer_config", config))))
    arguments = torch.zeros(1), torch.arange(300)[None]
    for rope in ropes:
        torch.testing.assert_close(rope(*arguments), target.model.model.rotary_emb(*arguments))


@pytest.mark.parametrize(("engine", "method"), [pair for pair in WITH_ROPE if pair[0] != "hydra"])
def test_a_head_never_inherits_rope_and_an_unknown_one_is_refused(engine, method, targets_by_rope, tmp_path):
    def with_keys(**keys):
        edit_config(tmp_path, lambda config: config.get("transformer_layer_config", config).update(keys))
        return load_head(tmp_path, targets_by_rope["default"].source.spec).head.target.rope

    export(tmp_path, targets_by_rope["default"], engine, method)
    with pytest.raises(InputError, match=r"10 in rope_theta, and 123456\.0 in rope_parameters"):
        with_keys(rope_theta=10)
    assert with_keys(rope_theta=None, rope_parameters=None) == {"rope_type": "default", "rope_theta": 10000}
    with pytest.raises(InputError, match="rope type is dynamic"):
        with_keys(rope_scaling={"type": "dynamic", "factor": 2.0})


def test_an_output_matrix_that_was_changed_after_the_export_is_kept(target, tmp_path):
    export(tmp_path, target, "vllm", "dflash")
    assert not load_head(tmp_path).head.own_outputs()  # the file holds only a copy of the target's rows
    edit_tensors(tmp_path, lambda tensors: tensors["lm_head.weight"].neg_())
    assert torch.equal(load_head(tmp_path).head.lm_head.weight, read_tensors(tmp_path)["lm_head.weight"])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "speculators"])
def test_an_engine_is_told_of_a_head_s_own_attention(engine, target, tmp_path):
    head = export(tmp_path, target, engine, "eagle3", attention_heads=2, head_dim=64, rope_theta=1e9)
    assert load_head(tmp_path).head.config == head.config
    (tmp_path / "headstart.json").unlink()
    published = load_head(tmp_path, target.source.spec).head
    assert (published.kv_shape, published.target.rope) == (head.kv_shape, head.target.rope)
    assert torch.equal(logits(published, target), logits(head, target))


@pytest.mark.parametrize("extra_rows", [-8, 8])
def test_the_target_s_weights_are_copied_at_the_head_s_size_however_they_are_padded(extra_rows, target, tmp_path):
    model = target.source.load_model()
    model.resize_token_embeddings(tiny.VOCAB_SIZE + extra_rows, mean_resizing=False)
    saved = exports.saved_head(target, "speculators", "eagle3", draft_vocab_size=None, own_lm_head=False)
    write_head(saved, "speculators", tmp_path, lambda: model)
    tensors = read_tensors(tmp_path)
    shared = tiny.VOCAB_SIZE - 8
    for name, module in (("lm_head.weight", model.lm_head), ("embed_tokens.weight", model.model.embed_tokens)):
        assert len(tensors[name]) == tiny.VOCAB_SIZE
        assert torch.equal(tensors[name][:shared], module.weight[:shared].bfloat16())
