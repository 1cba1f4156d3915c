"""The rest of the runtime works on a model with recurrent layers: its checkpoints, placements and request options."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from decode import LLM, GuidedDecodingParams, KvCacheConfig, MTPDecodingConfig, NGramDecodingConfig, SamplingParams
from decode.engine.engine import Engine
from decode.model.checkpoint import ModelCheckpoint
from decode.model.loading.loader import load_target
from tests.support import hybrids, mtp_modules, serving, tiny
from tests.support.devices import FAKES, placed_on_fake_gpus

GREEDY = SamplingParams(12, ignore_eos=True)
PROMPTS = tiny.PROMPTS[1:3]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return hybrids.save(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def plain_and_drafted(target, params=GREEDY):
    plain = tiny.decode(target, None, PROMPTS, params)
    drafted = tiny.decode(target, tiny.Oracle(plain, decoys=True), PROMPTS, params)
    return [[request.tokens for request in requests] for requests in (plain, drafted)]


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_half_of_a_published_layout(family, tmp_path):
    plain, drafted = plain_and_drafted(tiny.load(hybrids.save(tmp_path, family), "float32"))
    whole = AutoModelForImageTextToText.from_pretrained(tmp_path)
    whole.generation_config.eos_token_id = None
    expected = [whole.generate(torch.tensor([prompt]), max_new_tokens=12)[0].tolist() for prompt in PROMPTS]
    assert plain == drafted == expected


def test_the_models_own_mtp_module_drafts_a_tree(tmp_path):
    model = mtp_modules.save(tmp_path, "qwen3_5_text", layer_types=["linear_attention", "full_attention"])
    tree = MTPDecodingConfig(max_draft_len=2, max_total_draft_tokens=5)
    plain, drafted = (LLM(model, speculative_config=config, adaptive_draft=False) for config in (None, tree))
    assert drafted.generate([5, 6], GREEDY).outputs == plain.generate([5, 6], GREEDY).outputs


def test_int8_weights_give_one_text_with_and_without_a_tree(folder):
    plain, drafted = plain_and_drafted(load_target(ModelCheckpoint(folder, weights="int8")))
    assert plain == drafted


def test_each_state_stays_on_the_gpu_of_its_layer(tmp_path, monkeypatch, weights_stay):
    for module in ("kv_cache.cache", "engine.runner.recurrent_states"):
        monkeypatch.setattr(f"decode.{module}.free_bytes", lambda device: 2**20)
    layer_types = ["linear_attention", "full_attention"] * 3
    model = hybrids.save(tmp_path, "qwen3_5_text", num_hidden_layers=6, layer_types=layer_types)
    with placed_on_fake_gpus(model) as target:
        engine = Engine(target)
        assert [run.states.device for run in engine.runner.states.store.runs] == FAKES
        engine.submit(engine.request([5, 9, 7], GREEDY))
        engine.scheduler.admit()
        plan = engine.planner.plan(engine._schedule())
        assert plan.state_saves and engine.runner.step(plan).verified.tokens.device == FAKES[0]
        tokens = torch.zeros(5, dtype=torch.int64, device=FAKES[0])
        assert target.read(tokens, [2, 3], [5])[5].device == FAKES[0]


@pytest.mark.parametrize("overlap", [False, True])
def test_tokens_that_the_host_adds_to_a_draft_are_committed(overlap, folder):
    target = tiny.load(folder, "float32")
    constrained = SamplingParams(30, guided_decoding=GuidedDecodingParams(regex="[0-9]{2} is fixed [a-z]{4}"))
    plain = tiny.decode(target, None, PROMPTS, [GREEDY, constrained])
    predicted = SamplingParams(12, ignore_eos=True, prediction=plain[0].reply)
    drafted = tiny.decode(target, tiny.drafter("ngram", target), PROMPTS, [predicted, constrained], overlap=overlap)
    assert [request.tokens for request in drafted] == [request.tokens for request in plain]
    assert all(request.acceptance.length > 1.5 for request in drafted)


def test_a_server_reuses_the_state_of_a_conversation(folder):
    def chat(**options):
        llm = LLM(folder, dtype="float32", max_batch_size=2, **options)
        messages = []
        cached = []
        with llm, serving.serving(llm) as (url, _):
            for text in ("Tell me about recurrent layers.", "Go on."):
                messages.append({"role": "user", "content": text})
                create = serving.connect(url).chat.completions.create
                reply = create(model=serving.MODEL, messages=messages, max_tokens=8, temperature=0)
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
                cached.append(reply.usage.prompt_tokens_details.cached_tokens)
        return messages, cached

    expected, _ = chat(kv_cache_config=KvCacheConfig(enable_block_reuse=False))
    messages, cached = chat(speculative_config=NGramDecodingConfig())
    assert messages == expected and cached[1] > len(messages[0]["content"])
