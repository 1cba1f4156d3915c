import subprocess
import sys

import httpx
import pytest
from huggingface_hub.errors import GatedRepoError

from decode import LLM, Eagle3DecodingConfig, InputError, KvCacheConfig, NGramDecodingConfig, SamplingParams
from tests import tiny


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


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr("decode.source.ModelSource.load_model", lambda *a, **k: pytest.fail("weights were loaded"))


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
    ],
)
def test_a_prompt_that_cannot_run_is_refused_before_any_runs(prompt, max_tokens, message, llm, monkeypatch):
    monkeypatch.setattr("decode.engine.Engine.run", lambda *a: pytest.fail("decoding began"))
    with pytest.raises(InputError, match=message):
        llm.generate(["Hi", prompt], SamplingParams(max_tokens))


@pytest.mark.parametrize(
    "options", [{"max_tokens": 0}, {"temperature": -1}, {"temperature": float("nan")}, {"top_p": 2}, {"stop": ""}]
)
def test_bad_sampling_params_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SamplingParams(**options)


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


def test_other_weights_draw_a_warning_and_another_dtype_does_not(llama_folder, head_folder, tmp_path, caplog):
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


def test_importing_decode_loads_no_training_library():
    code = "import decode, sys; sys.exit(str({'lightning', 'deepspeed', 'datasets', 'wandb'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.endswith("set()\n")
