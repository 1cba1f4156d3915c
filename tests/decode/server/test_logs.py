"""The log has one line for each request, and holds no prompt."""

import logging
import re

import pytest

from decode import LLM, NGramDecodingConfig
from tests.support.gate import gated, until

SECRET = {"prompt": "a secret " * 4, "max_tokens": 12, "logit_bias": {"40": 100}}


@pytest.fixture(scope="module")
def llm(llama_folder):
    return LLM(llama_folder, speculative_config=NGramDecodingConfig(max_draft_len=4), adaptive_draft=False)


@pytest.fixture(autouse=True)
def info_level(caplog):
    caplog.set_level(logging.INFO, "decode")


def line_of(response, caplog):
    """Returns the level and the text of the one line about this request."""
    mark = f" id={response.headers['x-request-id']} "
    until(lambda: mark in caplog.text)
    (record,) = (record for record in caplog.records if mark in record.getMessage())
    return record.levelname, record.getMessage()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_one_line_with_its_counts_and_without_its_text(stream, http, caplog):
    level, line = line_of(http.post("/v1/completions", json=SECRET | {"stream": stream}), caplog)
    assert level == "INFO" and line.startswith("POST /v1/completions 200 id=req_")
    assert "prompt_tokens=36 " in line and "completion_tokens=12 " in line and "finish=length" in line
    assert float(re.search("acceptance_length=(\\S+)", line)[1]) > 1.5
    assert "secret" not in caplog.text


def test_an_error_has_its_reason_and_a_client_cannot_forge_a_line(http, caplog):
    level, line = line_of(http.post("/v1/completions", json=SECRET | {"a\nb": 1}), caplog)
    assert level == "WARNING" and " 400 " in line and 'error="This server does not support a\\nb.' in line
    _, line = line_of(http.get("/a%0Ab"), caplog)
    assert line.startswith("GET /a%0Ab 404 ") and "\n" not in line
    _, line = line_of(http.get("/v1/models", headers={"Authorization": "Bearer a-secret"}), caplog)
    assert " 401 " in line and "secret" not in caplog.text


def test_a_failure_is_logged_as_one_even_in_a_stream_or_outside_the_engine(http, llm, caplog, monkeypatch):
    monkeypatch.setattr(llm.engine_thread.engine, "step", lambda: 1 / 0)
    responses = [http.post("/v1/completions", json=SECRET | {"stream": True})]
    monkeypatch.setattr(llm.engine_thread, "encode", lambda *_: 1 / 0)
    responses.append(http.post("/v1/completions", json=SECRET, headers={"Connection": "close"}))
    for response in responses:
        level, line = line_of(response, caplog)
        assert level == "ERROR" and " 500 " in line and "ZeroDivisionError" in line


def test_the_clients_id_is_kept_if_it_is_plain(http):
    assert http.get("/health", headers={"X-Request-Id": "trace-7"}).headers["x-request-id"] == "trace-7"
    for odd in ("a b", "a" * 129, 'a"'):
        assert http.get("/health", headers={"X-Request-Id": odd}).headers["x-request-id"].startswith("req_")


def test_polling_is_not_logged_at_info(http, caplog):
    http.get("/health")
    http.get("/metrics")
    line_of(http.get("/v1/models"), caplog)
    assert "/health" not in caplog.text and "/metrics" not in caplog.text


def test_a_client_that_leaves_is_logged_as_499(http, llm, caplog):
    with gated(llm.engine_thread.engine):
        with http.stream("POST", "/v1/completions", json=SECRET | {"stream": True}) as response:
            pass
        level, line = line_of(response, caplog)
    assert level == "INFO" and " 499 " in line and "finish=cancelled" in line
    until(lambda: not llm.engine_thread.load)
