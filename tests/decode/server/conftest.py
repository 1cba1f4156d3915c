"""Provides a server with a head and n-grams, and its clients. A module may have an `llm` of its own."""

import httpx
import pytest

from benchmarks.serve_load import HEADERS
from decode import LLM, HeadDecodingConfig, NGramDecodingConfig
from tests.support.gate import PATIENCE, is_empty, until
from tests.support.serving import BATCH, connect, serving


@pytest.fixture(scope="module")
def llm(llama_folder, head_folder):
    drafters = [HeadDecodingConfig(speculative_model=head_folder), NGramDecodingConfig(max_draft_len=4)]
    return LLM(llama_folder, speculative_config=drafters, adaptive_draft=False, dtype="float64", max_batch_size=BATCH)


@pytest.fixture(scope="module")
def url(llm):
    with serving(llm) as (address, _):
        yield address


@pytest.fixture(scope="module")
def client(url):
    with connect(url) as made:
        yield made


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, headers=HEADERS, trust_env=False, timeout=PATIENCE) as made:
        yield made


@pytest.fixture
def nothing_is_left(llm):
    yield
    until(lambda: is_empty(llm.engine_thread.engine) and not llm.engine_thread.load)
