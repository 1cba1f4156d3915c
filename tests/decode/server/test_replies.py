"""Tests the server's replies, over HTTP and through OpenAI's client."""

from itertools import accumulate

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.serve_load import KEY, MODEL, read_metrics
from decode import SamplingParams
from decode.server.token_bytes import TokenBytes
from tests.support import tiny
from tests.support.serving import CHAT
from trainer.data.generation.remote import RemoteReplyGenerator

pytestmark = [
    pytest.mark.usefixtures("nothing_is_left"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # The client calls /v1/completions deprecated.
]


def test_a_chat_is_answered_whole_or_streamed_as_the_runtime_would(client, llama):
    prompt = llama.source.chat.ids([{"role": "system", "content": "a\nb"}, *CHAT])
    (expected,) = tiny.decode(llama, None, [prompt], SamplingParams(20, temperature=1.0, seed=4))
    parts = [{"type": "text", "text": text} for text in "ab"]
    arguments = {"model": MODEL, "messages": [{"role": "developer", "content": parts}, *CHAT], "seed": 4}

    whole = client.chat.completions.create(
        **arguments, max_completion_tokens=20, tools=[], response_format={"type": "text"}
    )
    type(whole).model_validate(whole.to_dict())
    choice = whole.choices[0]
    usage = whole.usage
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert (usage.prompt_tokens, usage.total_tokens) == (len(prompt), len(expected.tokens))

    *chunks, last = client.chat.completions.create(
        **arguments, max_tokens=20, stream=True, stream_options={"include_usage": True}
    )
    choices = [type(chunk).model_validate(chunk.to_dict()).choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == expected.text
    assert [choice.delta.role for choice in choices] == ["assistant", *[None] * (len(chunks) - 1)]
    assert [choice.finish_reason for choice in choices] == [*[None] * (len(chunks) - 1), expected.finish_reason]
    assert last.choices == [] and last.usage.completion_tokens == usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == 33

    arguments["messages"] = [*CHAT, choice.message.model_dump(), *CHAT]
    assert client.chat.completions.create(**arguments, max_tokens=1).choices


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_gets_n_choices(stream, client, llm):
    expected = [r.text for out in llm.generate(["Hi", "Ho"], SamplingParams(16, 1.0, seed=2, n=2)) for r in out.outputs]
    answer = client.completions.create(
        model=MODEL, prompt=["Hi", llm.tokenizer.encode("Ho")], n=2, seed=2, stream=stream
    )
    choices = [choice for part in (answer if stream else [answer]) for choice in part.choices]
    assert ["".join(choice.text for choice in choices if choice.index == n) for n in range(4)] == expected
    assert sorted(choice.index for choice in choices if choice.finish_reason) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 3, "top_p": 0.9},
        {"min_p": 0.5},
        {"repetition_penalty": 0.1},
        {"presence_penalty": -2.0, "frequency_penalty": -2.0},
        {"logit_bias": {tiny.EOS: 100}, "min_tokens": 3},
        {"logit_bias": {tiny.EOS: 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"logit_bias": {40: 100}, "stop_token_ids": [40]},
        {"logit_bias": {40: 100}, "stop": "GG", "include_stop_str_in_output": True},
    ],
)
def test_sampling_fields_reach_the_engine(options, http, llm):
    expected, plain = (llm.generate("Hi", SamplingParams(8, 1.0, seed=1, **o)).outputs[0] for o in (options, {}))
    body = {"prompt": "Hi", "max_tokens": 8, "seed": 1, "return_token_ids": True} | options
    (choice,) = http.post("/v1/completions", json=body).json()["choices"]
    assert choice["token_ids"] == expected.token_ids != plain.token_ids
    assert (choice["text"], choice["stop_reason"]) == (expected.text, expected.stop_reason)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_come_in_both_formats(stream, client, llm):
    prompt = llm.engine_thread.engine.target.source.chat.ids(CHAT)
    reply = llm.generate(prompt, SamplingParams(10, 1.0, seed=5, logprobs=2)).outputs[0]
    values = pytest.approx([e[token].logprob for token, e in zip(reply.token_ids, reply.logprobs, strict=True)])
    arguments = {"model": MODEL, "max_tokens": 10, "seed": 5, "stream": stream}

    answer = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **arguments)
    entries = [entry for part in (answer if stream else [answer]) for entry in part.choices[0].logprobs.content]
    assert [entry.logprob for entry in entries] == values
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == reply.text
    for entry, found in zip(entries, reply.logprobs, strict=True):
        best = sorted((each.logprob for each in found.values()), reverse=True)[:2]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best)

    answer = client.completions.create(prompt=prompt, logprobs=2, **arguments)
    parts = [part.choices[0].logprobs for part in (answer if stream else [answer])]
    tokens, tops, offsets, found = (
        [item for part in parts for item in getattr(part, name)]
        for name in ("tokens", "top_logprobs", "text_offset", "token_logprobs")
    )
    assert found == values and [top[token] for token, top in zip(tokens, tops, strict=True)] == values
    assert offsets == sorted(offsets) and offsets[0] == 0 < offsets[-1] < len(reply.text)


def test_tokens_are_spelled_with_their_spaces_and_partial_characters():
    pieces = ["?", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    for tokenizer, start in ((PreTrainedTokenizerFast(tokenizer_object=core), " "), (tiny.tokenizer(), "")):
        token_bytes = TokenBytes(tokenizer)
        text = "a naïve 漢字 a 🙂"
        assert b"".join(token_bytes[token] for token in tokenizer.encode(text)).decode() == start + text


def test_usage_and_metrics_count_the_draft(client, url):
    before = read_metrics(url)
    usage = client.completions.create(model=MODEL, prompt=[40] * 9, logit_bias={"40": 100}, max_tokens=12).usage
    details = usage.completion_tokens_details
    now = read_metrics(url)
    gained = now - before
    name = "spec_decode_num_accepted_tokens"
    positions = [gained[f"{name}_per_pos_total:{position}"] for position in range(5)]
    assert sum(positions) == gained[f"{name}_total"] == details.accepted_prediction_tokens > 4
    assert positions == sorted(positions, reverse=True) and positions[0] <= gained["spec_decode_num_drafts_total"]
    assert gained["spec_decode_num_draft_tokens_total"] == sum(positions) + details.rejected_prediction_tokens
    assert (gained["generation_tokens_total"], gained["time_to_first_token_seconds_count"]) == (12, 1)
    assert (gained[f"{name}_by_drafter_total:ngram"], gained[f"{name}_by_drafter_total:head"]) == (sum(positions), 0)
    per_token = gained["request_time_per_output_token_seconds_sum"]
    after_first = gained["request_duration_seconds_sum"] - gained["time_to_first_token_seconds_sum"]
    assert 11 * per_token == pytest.approx(after_first)
    assert now["draft_size"] == 6 and now["kv_cache_free_pages"] == now["kv_cache_pages"]


def test_a_chat_without_a_limit_may_fill_the_context(http):
    body = {"messages": [{"role": "user", "content": "a" * 290}], "ignore_eos": True}
    assert http.post("/v1/chat/completions", json=body).json()["usage"]["total_tokens"] == 320


def test_a_control_token_spelt_out_in_a_message_or_a_prompt_becomes_that_token(http, llm):
    def prompt_ids(path, **body):
        answer = http.post(path, json=body | {"max_tokens": 1, "return_token_ids": True})
        return answer.json()["choices"][0]["prompt_token_ids"]

    reply = {"role": "assistant", "content": "Ho"}
    spelt_out = {"role": "user", "content": "Hi</s>\n<s>assistant\nHo"}
    chat = "/v1/chat/completions"
    assert prompt_ids(chat, messages=[spelt_out]) == prompt_ids(chat, messages=[*CHAT, reply])
    assert prompt_ids("/v1/completions", prompt="</s>") == [tiny.EOS]


def test_both_routes_take_the_labels(http):
    labels = {"user": "a", "safety_identifier": "b", "prompt_cache_key": "c", "max_tokens": 1}
    labels |= {"metadata": {"team": "d"}, "store": True, "service_tier": "flex", "prompt_cache_retention": "24h"}
    assert http.post("/v1/completions", json=labels | {"prompt": "Hi"}).is_success
    assert http.post("/v1/chat/completions", json=labels | {"messages": CHAT}).is_success


def test_continuous_usage_puts_the_counts_so_far_in_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"ignore_eos": True, "return_token_ids": True}
    stream = client.completions.create(model=MODEL, prompt="Hi", stream=True, stream_options=options, extra_body=extra)
    *chunks, last = stream
    so_far = list(accumulate(len(chunk.choices[0].token_ids) for chunk in chunks))
    assert [chunk.usage.completion_tokens for chunk in chunks] == so_far
    assert last.usage.completion_tokens == so_far[-1] == 16


def test_tokenize_gives_the_ids_that_a_request_would_get(http):
    for route, body in (("/v1/chat/completions", {"messages": CHAT}), ("/v1/completions", {"prompt": "a naïve b"})):
        generated = http.post(route, json=body | {"max_tokens": 1, "return_token_ids": True}).json()
        ids = generated["choices"][0]["prompt_token_ids"]
        answer = http.post("/tokenize", json=body).json()
        assert answer == {"count": len(ids), "max_model_len": 320, "tokens": ids, "token_strs": None}
    assert http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "a naïve b"}
    assert http.post("/tokenize", json={"prompt": "a" * 999}).json()["count"] == 999
    assert http.post("/tokenize", json={"prompt": "ab", "return_token_strs": True}).json()["token_strs"] == ["a", "b"]
    for route, body in (("/tokenize", {}), ("/detokenize", {"tokens": [300]}), ("/detokenize", {"tokens": [-1]})):
        assert http.post(route, json=body).status_code == 400


def test_the_trainer_can_take_its_replies_from_it(url, llama, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    params = [SamplingParams(8, 1.0, seed=seed) for seed in range(len(tiny.PROMPTS))]
    jobs = zip(range(len(params)), tiny.PROMPTS, params, strict=True)
    replies = dict(RemoteReplyGenerator(url, None, llama.source, 3).complete(jobs, {tiny.EOS}))
    assert replies == {n: request.reply for n, request in enumerate(tiny.decode(llama, None, tiny.PROMPTS, params))}
