"""LangChain's tool calling and structured output work against the server, unchanged."""

from typing import Literal

import httpx
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

from benchmarks.serve_load import KEY, MODEL
from tests.support import tool_models
from tests.support.tool_models import TEMPLATES, client_for, replying

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@tool
def weather(city: str) -> str:
    """Gives the forecast."""
    return f"Sleet in {city}"


class Forecast(BaseModel, extra="forbid"):
    """Says what the sky will do."""

    sky: Literal["rain", "sun"]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return tool_models.load(tmp_path_factory.mktemp("langchain"))


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def model(request, llm, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with client_for(llm, TEMPLATES["hermes"]) as client, httpx.Client(trust_env=False) as direct:
        options = {"use_responses_api": request.param, "http_client": direct, "reasoning_effort": "none"}
        yield ChatOpenAI(model=MODEL, base_url=str(client.base_url), api_key=KEY, max_retries=0, **options)


def test_bind_tools_runs_a_loop_and_streams_its_call(model, llm):
    bound = model.bind_tools([weather])
    messages = [HumanMessage("Rain?")]
    with replying(llm, f"<think>Hm.</think>{CALL}"):
        first = bound.invoke(messages)
        start, *chunks = bound.stream(messages)
    for message in (first, sum(chunks, start)):
        (call,) = message.tool_calls
        assert (call["name"], call["args"]) == ("weather", {"city": "Oslo"})
        with replying(llm, "No.") as prompts:
            assert bound.invoke([*messages, message, weather.invoke(call)]).text == "No."
        assert CALL in prompts[0] and "tool: Sleet in Oslo" in prompts[0]


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_with_structured_output_gives_the_model(method, model):
    assert isinstance(model.with_structured_output(Forecast, method=method).invoke("Rain?"), Forecast)
