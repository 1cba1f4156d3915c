"""The log has a periodic line for throughput. No other server runs in this module, since it would add its own."""

import logging
import re
from itertools import count

from benchmarks.serve_load import MODEL
from tests.support.gate import gated, until
from tests.support.serving import connect, serving


def test_each_token_is_counted_once_even_while_its_reply_is_under_way(llm, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "decode")
    monkeypatch.setattr("decode.server.throughput.INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr("decode.server.throughput.monotonic", count().__next__)  # A line spans a second.

    def logged(name):
        return sum(map(float, re.findall(f"{name}_tokens_per_second=(\\S+)", caplog.text)))

    with serving(llm) as (url, _), connect(url) as client:
        with gated(llm.engine_thread.engine) as iterations:
            fields = {"prompt": [5] * 36, "max_tokens": 12, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(model=MODEL, stream=True, **fields)
            iterations.release()
            until(lambda: logged("generated"))
            assert logged("generated") < 12 and "running=1 waiting=0" in caplog.text
        list(stream)
        until(lambda: logged("generated") >= 12)
    assert (logged("prompt"), logged("generated")) == (36, 12)
