"""Tests generating replies on an OpenAI-compatible server, and through that the shared client."""

import copy
import signal
import socket
import threading
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from decode.core.sampling_params import SamplingParams
from spec_common import openai_client
from spec_common.errors import InputError
from tests.support import tiny
from tests.support.reply_server import DROP, HANG, serve
from trainer.data.generation.remote import RemoteReplyGenerator

JOBS = [(n, prompt, SamplingParams(5, 1.0, seed=2**64 - 1 - n)) for n, prompt in enumerate(tiny.PROMPTS)]
KEY = "sk-very-secret"


@pytest.fixture(autouse=True)
def no_pauses_key_or_proxy(monkeypatch):
    monkeypatch.setattr("trainer.data.generation.remote.PAUSES", (0,) * 5)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def served(llama):
    with serve(llama) as running:
        yield running


def connect(served, concurrency=1, model=None):
    return RemoteReplyGenerator(served.url, model, served.target.source, concurrency)


def replies(served, jobs=JOBS[:1], concurrency=1):
    return dict(connect(served, concurrency).complete(jobs, {tiny.EOS}))


def answer(finish_reason="stop", **choice):
    return 200, {"choices": [{"finish_reason": finish_reason, **choice}]}


def letters(text):
    return tiny.tokenizer().encode(text)


def with_tokenizer(source, tokenizer):
    source = copy.copy(source)
    source.chat = copy.copy(source.chat)
    source.tokenizer = source.chat.tokenizer = tokenizer
    return source


def sentencepiece():
    core = Tokenizer(models.BPE({p: n for n, p in enumerate(["<s>", "</s>", "?", *"▁\nab"])}, [], unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("refused", [(), ("return_token_ids",)])
def test_replies_are_the_runtimes_own(llama, served, refused):
    served.refused_fields = refused
    params = [replace(params, seed=params.seed % 2**31) for *_, params in JOBS]
    expected = [request.reply for request in tiny.decode(llama, None, tiny.PROMPTS, params)]
    assert replies(served, JOBS, 3) == dict(enumerate(expected))
    neutral = {"top_p": 1, "top_k": 0 if refused else -1, "min_p": 0, "repetition_penalty": 1, "stop_token_ids": [1]}
    assert all(neutral.items() <= body.items() for body in served.requests)


def test_a_server_may_know_only_openais_fields(served):
    served.refused_fields, served.failures = ("top_k", "stop_token_ids"), [answer(text="ab")]
    assert replies(served) == {0: [*letters("ab"), tiny.EOS]}


def test_jobs_are_read_by_the_caller_as_requests_finish(served):
    served.together, readers = 3, []

    def jobs():
        for job in JOBS:
            readers.append(threading.current_thread())
            yield job

    read = [len(readers) for _ in connect(served, 3).complete(jobs(), {tiny.EOS})]
    assert (read, served.peak, set(readers)) == ([3, 4, 5, 5, 5], 3, {threading.current_thread()})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (answer(text="ab"), [*letters("ab"), 1]),
        (answer(text=""), [1]),
        (answer(text="ab</s>c"), [*letters("ab"), 1]),
        (answer(text="ab", stop_reason=299), [*letters("ab"), 299]),
        (answer(text="ab", matched_stop=299), [*letters("ab"), 299]),
        (answer("length", text="ab"), letters("ab")),
        (answer(text="abcdefg"), letters("abcde")),
        (answer(text="ab", token_ids=[7, 299]), [7, 299]),
        (answer(text="ab", token_ids=[7]), [7, 1]),
    ],
)
def test_a_reply_ends_as_the_runtimes_would(served, given, expected):
    served.failures = [given]
    assert dict(connect(served).complete(JOBS[:1], {1, 299})) == {0: expected}


def test_a_reply_ends_with_the_templates_end_token(llama, served):
    source = with_tokenizer(llama.source, tiny.tokenizer(tiny.CHATML.replace("</s>", "~")))
    served.failures = [answer(text="a")]
    client = RemoteReplyGenerator(served.url, None, source, 1)
    assert dict(client.complete(JOBS[:1], {tiny.EOS, *letters("~")})) == {0: letters("a~")}


def test_text_gains_no_space_or_bos(llama, served):
    served.tokenizer, served.failures = sentencepiece(), [answer(text="a b"), answer(text=" a")]
    client = RemoteReplyGenerator(served.url, None, with_tokenizer(llama.source, sentencepiece()), 1)
    found = [served.tokenizer.convert_ids_to_tokens(ids) for _, ids in client.complete(JOBS[:2], {1})]
    assert found == [["a", "▁", "b", "</s>"], ["▁", "a", "</s>"]]


def test_another_tokenizer_is_refused_by_its_ids_or_their_count(served):
    for tokenizer, token_ids in [(tiny.tokenizer(reverse=True), True), (sentencepiece(), False)]:
        served.tokenizer = tokenizer
        served.token_ids = token_ids
        with pytest.raises(InputError, match="a different tokenizer"):
            connect(served)


def test_the_model_is_the_given_the_targets_or_the_only_one(llama, served):
    alike = f"org/{Path(llama.source.name).name}"
    served.models = ["other", alike]
    assert (connect(served, model="other").model, connect(served).model) == ("other", alike)
    served.models = ["only"]
    assert connect(served).model == "only"
    served.models = ["one", "two"]
    for model in (None, "three"):
        with pytest.raises(InputError, match=r"one, two\. Set data.server_model"):
            connect(served, model=model)


@pytest.mark.parametrize("ending", ["/", "/v1", "/v1/"])
def test_the_url_may_end_in_v1(llama, served, ending):
    assert RemoteReplyGenerator(served.url + ending, None, llama.source, 1).url == f"{served.url}/v1"


@pytest.mark.parametrize("form", ["http://me:secret@{}", "http://{}?key=secret", "{}", "ftp://{}", "http://{}secret"])
def test_a_bad_url_is_refused_and_not_repeated(llama, served, form):
    with pytest.raises(InputError, match=r"^data\.server") as caught:
        RemoteReplyGenerator(form.format(served.url.removeprefix("http://")), None, llama.source, 1)
    assert "secret" not in str(caught.value)


def test_a_server_that_is_down_is_reported_at_the_start(llama):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Start the server"):
            RemoteReplyGenerator(f"http://127.0.0.1:{held.getsockname()[1]}", None, llama.source, 1)


def test_temporary_failures_are_retried(served):
    expected = replies(served)
    served.failures = [408, 429, 500, 503, DROP]
    assert replies(served) == expected
    assert served.requests == served.requests[:1] * 7


def test_a_streamed_request_is_never_retried(served):
    served.failures = [(503, "", {"Retry-After": 0})]
    client = openai_client.OpenAIClient(served.url, "--server", max_idle_connections=0)
    with client, pytest.raises(InputError, match="503"), client.stream("completions", {"prompt": [1]}):
        pass
    assert len(served.requests) == 1


def test_a_timeout_is_retried(served, monkeypatch):
    client = connect(served)
    monkeypatch.setattr(openai_client, "TIMEOUT_SECONDS", 0.3)
    served.failures = [HANG, *[answer(token_ids=[1])] * 5]
    assert dict(client.complete(JOBS[:1], {1})) == {0: [1]}


def test_retry_after_is_followed_up_to_a_cap(served, monkeypatch):
    pauses = []
    instant = type("Instant", (threading.Event,), {"wait": lambda _, seconds: pauses.append(seconds)})
    monkeypatch.setattr("trainer.data.generation.remote.Event", instant)
    monkeypatch.setattr(openai_client, "time", lambda: 1e9)
    served.failures = [(429, "", {"Retry-After": value}) for value in (7, 9999, formatdate(1e9 + 9), "soon")]
    replies(served)
    assert pauses == [7, openai_client.MAX_RETRY_AFTER_SECONDS, 9, 0]


def test_a_server_that_goes_down_leaves_its_replies_and_says_to_resume(served):
    served.down_after, tags = 2, []
    with pytest.raises(InputError, match=r"is kept.*--resume"):
        for tag, _ in connect(served).complete(JOBS, {1}):
            tags.append(tag)
    assert tags == [0, 1]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((400, {"error": {"message": "Too long\nTraceback"}}), r"\(400, Too long\)\. Check"),
        ((404, "x" * 999), r"\(404, x{200}\)"),
        ((200, "<html>"), r"cannot be used \(<html>\)"),
        ((200, {"choices": []}), "cannot be used"),
        (answer(text=None), "cannot be used"),
        (answer(token_ids=[tiny.VOCAB_SIZE]), "cannot be used"),
        (answer("abort", text="a"), "cannot be used"),
    ],
)
def test_other_failures_are_not_retried(served, failure, message):
    served.failures = [failure]
    with pytest.raises(InputError, match=message):
        replies(served)
    assert len(served.requests) == 1


def test_the_key_is_sent_and_never_shown(served, monkeypatch):
    served.key = KEY
    for wrong in ("", f"{KEY}-2", f"{KEY}\n2", KEY * 40):
        monkeypatch.setenv("OPENAI_API_KEY", wrong)
        with pytest.raises(InputError, match="OPENAI_API_KEY") as caught:
            connect(served)
        assert "secret" not in str(caught.value)
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    assert replies(served)


def test_an_error_waits_for_no_request_and_ends_the_retries(served):
    served.together, served.failures = 3, [HANG, (503, "", {"Retry-After": 100}), 400]
    before = set(threading.enumerate())
    with pytest.raises(InputError, match="400"):
        replies(served, JOBS, 3)
    assert served.open
    served.closed.set()
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_ctrl_c_waits_for_no_request(served):
    served.failures, workers = [HANG], []

    def jobs():
        before = set(threading.enumerate())
        yield JOBS[0]
        with served.state:
            served.state.wait_for(lambda: served.open, timeout=30)
        workers.extend(thread for thread in set(threading.enumerate()) - before if "work" in thread.name)
        signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt):
        replies(served, jobs(), 2)
    assert served.open == 1
    assert [thread.daemon for thread in workers] == [True]
