import subprocess
import sys

import httpx
import pytest
from huggingface_hub.errors import GatedRepoError

from decode import LLM, Eagle3DecodingConfig, InputError, KvCacheConfig, NGramDecodingConfig, SamplingParams
from decode.engine.draft_size.policy import AdaptiveDraftSize
from decode.verify.base import Verifier
from tests.support import tiny


class Moody(Verifier):
    depends_on_draft = True


class WithVerifier(NGramDecodingConfig):
    def verifier(self):
        return Moody()


@pytest.fixture(scope="module")
def llm(llama_folder, head_folder):
    return LLM(
        model=llama_folder,
        speculative_config=[
            Eagle3DecodingConfig(max_draft_len=3, speculative_model=head_folder),
            NGramDecodingConfig(),
        ],
        kv_cache_config=KvCacheConfig(free_gpu_memory_fraction=0.8, max_tokens=256),
        dtype="float64",
    )


def test_one_prompt_gives_one_output_and_a_batch_a_list(llm, llama):
    params = SamplingParams(max_tokens=9, temperature=0, ignore_eos=True)
    one = llm.generate("What is a draft head?", params)
    (expected,) = tiny.decode(llama, None, [one.prompt_token_ids], params)
    output = one.outputs[0]
    assert (output.text, output.token_ids, output.finish_reason) == (expected.text, expected.reply, "length")

    many = llm.generate(["Hi", one.prompt_token_ids], [SamplingParams(max_tokens=2), params])
    assert [len(result.outputs[0].token_ids) for result in many] == [2, 9]
    assert many[1].outputs == one.outputs == llm.generate(one.prompt_token_ids, params).outputs
    assert llm.generate([]) == []


def test_sampling_without_a_seed_varies(llm):
    results = llm.generate(["Hi"] * 3, SamplingParams(temperature=2, ignore_eos=True))
    assert len({tuple(result.outputs[0].token_ids) for result in results}) == 3


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message"),
    [
        ("a" * 320, 1, "320 tokens, and the context holds 320"),
        ("a" * 200, 100, "the KV cache holds 256"),
        ("", 1, "empty"),
        ([4, 300], 1, "outside 0 to 299"),
        ([4, 5.0], 1, "a list of token ids"),
        ({"prompt": "Hi", "multi_modal_data": {}}, 1, "only text is supported"),
        ("\ud800", 1, "lone surrogate"),
    ],
)
def test_a_prompt_that_cannot_run_is_refused_before_any_runs(prompt, max_tokens, message, llm, monkeypatch):
    monkeypatch.setattr("decode.engine.engine_thread.EngineThread.submit", lambda *a: pytest.fail("decoding began"))
    with pytest.raises(InputError, match=message):
        llm.generate(["Hi", prompt], SamplingParams(max_tokens))


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"stop": ""}]
)
def test_bad_sampling_params_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SamplingParams(**options)


def test_sampling_params_of_another_type_are_refused(llm):
    for generate in (llm.generate, llm.generate_async):
        with pytest.raises(InputError, match="Give a SamplingParams"):
            generate("Hi", {"max_tokens": 4})


def test_too_long_a_draft_is_refused(llama_folder, head_folder, no_weights):
    for config in (
        Eagle3DecodingConfig(speculative_model=head_folder, max_draft_len=65),
        NGramDecodingConfig(max_draft_len=65),
    ):
        with pytest.raises(InputError, match=r"depth 65 is longer than the 64.*max_draft_len"):
            LLM(llama_folder, speculative_config=config)


@pytest.mark.parametrize("difference", ["hidden_size", "num_layers", "another vocabulary"])
def test_a_head_for_another_target_is_refused(difference, head_folder, tmp_path, no_weights):
    changes = {"hidden_size": {"hidden_size": 32}, "num_layers": {"num_hidden_layers": 7}}
    tiny.save_model(tmp_path, **changes.get(difference, {}))
    tiny.tokenizer(reverse=difference not in changes).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"was made for .*{difference}"):
        LLM(tmp_path, speculative_config=Eagle3DecodingConfig(speculative_model=head_folder))


def test_other_weights_give_a_warning_and_another_dtype_does_not(llama_folder, head_folder, tmp_path, caplog):
    config = Eagle3DecodingConfig(speculative_model=head_folder)
    for dtype in ("bfloat16", "float16"):
        assert LLM(llama_folder, speculative_config=config, dtype=dtype).generate("Hi").finished
    assert "other weights" not in caplog.text
    LLM(tiny.save_model(tmp_path, seed=1), speculative_config=config)
    assert "other weights" in caplog.text


@pytest.mark.parametrize("name", ["no/such-model", "./no/such/folder"])
def test_a_missing_model_or_head_is_named(name, llama_folder, no_weights):
    with pytest.raises(InputError, match=f"no model at {name}"):
        LLM(name)
    with pytest.raises(InputError, match=f"no head at {name}"):
        LLM(llama_folder, speculative_config=Eagle3DecodingConfig(speculative_model=name))


def test_a_gated_model_says_how_to_get_access(monkeypatch):
    def refuse(*args, **kwargs):
        raise GatedRepoError("401", response=httpx.Response(401, request=httpx.Request("GET", "mock:")))

    monkeypatch.setattr("transformers.utils.hub.hf_hub_download", refuse)
    with pytest.raises(InputError, match=r"acme/model is gated.*hf auth login"):
        LLM("acme/model")


def test_a_prompt_may_be_a_dict(llm):
    plain = llm.generate("Hi")
    text, ids = llm.generate([{"prompt": "Hi"}, {"prompt_token_ids": plain.prompt_token_ids}])
    assert text.outputs == ids.outputs == llm.generate({"prompt": "Hi"}).outputs == plain.outputs
    assert (text.prompt, ids.prompt) == ("Hi", None)


def test_n_replies_differ_and_repeat_and_the_first_keeps_the_seed(llm):
    def replies(seed, n):
        return llm.generate("Hi", SamplingParams(6, 2.0, seed=seed, n=n, ignore_eos=True)).outputs

    three = replies(7, 3)
    assert [reply.index for reply in three] == [0, 1, 2]
    assert three == replies(7, 3) and three[:1] == replies(7, 1)
    assert len({tuple(reply.token_ids) for reply in three + replies(8, 3)}) == 6


def test_too_long_a_given_draft_ends_that_request_alone(llm):
    params = [SamplingParams(4), SamplingParams(4, n=2, draft_tokens=[5, 6])]
    good, bad = llm.generate(["Hi", "Ho"], params)
    assert good.error is None and good.outputs == llm.generate("Hi", params[0]).outputs
    assert bad.finished and [reply.finish_reason for reply in bad.outputs] == ["error"] * 2
    for lone in (llm.generate, llm.generate_async, lambda *_: bad.result()):
        with pytest.raises(InputError, match="The draft has 2 tokens"):
            lone("Ho", params[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trust_remote_code": True}, "trust_remote_code is set"),
        ({"revision": "v2"}, "is a folder, which has no revisions"),
        ({"max_batch_size": None}, "max_batch_size is None"),
        ({"kv_cache_config": {"max_tokens": 64}}, "Give a KvCacheConfig"),
        ({"max_num_tokens": 0}, "max_num_tokens is 0"),
        ({"tokenizer": "no/such-tokenizer"}, "no tokenizer at no/such-tokenizer"),
        ({"speculative_config": "ngram"}, "speculative_config is 'ngram'"),
        ({"acceptance": "typical"}, "acceptance is 'typical'"),
        ({"cuda_graph_config": {"batch_sizes": [1]}}, "Give a CudaGraphConfig"),
        (
            {"acceptance": Verifier(), "speculative_config": WithVerifier()},
            "acceptance and WithVerifier ask for different",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_weights_load(options, message, llama_folder, no_weights):
    with pytest.raises(InputError, match=message):
        LLM(llama_folder, **options)


@pytest.mark.parametrize(
    ("config", "options", "adaptive", "limits"),
    [
        (NGramDecodingConfig(), {}, True, None),
        (NGramDecodingConfig(), {"adaptive_draft": False}, False, None),
        (NGramDecodingConfig(), {"acceptance": Moody()}, False, None),
        (WithVerifier(), {}, False, None),
        (WithVerifier(), {"adaptive_draft": True}, True, None),
        (NGramDecodingConfig(max_concurrency=2), {}, True, [10, 10, 0]),
        (
            [NGramDecodingConfig(draft_len_schedule={1: 4, 8: 2}), NGramDecodingConfig(max_concurrency=2)],
            {},
            False,
            [4, 2, 0],
        ),
    ],
)
def test_the_draft_adapts_unless_something_fixes_it(config, options, adaptive, limits, llama_folder):
    engine = LLM(llama_folder, speculative_config=config, **options).engine_thread.engine
    assert isinstance(engine.draft_size_policy, AdaptiveDraftSize) == adaptive and not engine.overlap
    assert isinstance(engine.config.verifier, Moody) == ("acceptance" in options or isinstance(config, WithVerifier))
    assert [engine.draft_size_policy.limit(size) for size in (1, 2, 3)] == (limits or [10] * 3)


def test_the_tokenizer_may_come_from_elsewhere(llama_folder, tmp_path):
    other = tiny.tokenizer(reverse=True)
    other.save_pretrained(tmp_path)
    for tokenizer in (other, tmp_path):
        assert LLM(llama_folder, tokenizer).generate("Hi").prompt_token_ids == other.encode("Hi")


def test_importing_decode_loads_no_training_or_serving_library():
    heavy = {"lightning", "deepspeed", "datasets", "wandb", "fastapi", "uvicorn", "prometheus_client"}
    code = f"import decode.cli.main, sys; sys.exit(str({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.endswith("set()\n")
