"""EOS, stop strings and the token cap end a reply inside an accepted run just where plain decoding does."""

from dataclasses import replace
from itertools import product

import pytest
from tokenizers import decoders

from decode import SamplingParams
from decode.engine.engine import Engine
from tests.support import tiny

PROMPT, LENGTH = [5, 9, 77], 11


def fields(request):
    return request.text, request.reply, request.finish_reason, request.stop_reason, ranks(request)


def ranks(request):
    return [{token: entry.rank for token, entry in place.items()} for place in request.logprobs]


@pytest.fixture(scope="module")
def llama(llama_folder):
    """Every token decodes to a text of its own, where bytes would join into characters."""
    target = tiny.load(llama_folder)
    target.source.tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    return target


@pytest.fixture(scope="module")
def known(llama):
    """Returns a reply in which no token's text occurs twice, so that any offset can be a stop."""
    params = [SamplingParams(LENGTH, 1.0, seed=seed, ignore_eos=True, logprobs=2) for seed in range(30)]
    for request in tiny.decode(llama, None, [PROMPT] * len(params), params):
        pieces = [llama.source.tokenizer.decode([token]) for token in request.reply]
        if all(request.text.count(piece) == 1 for piece in pieces):
            return request, pieces
    raise AssertionError("no seed gave such a reply")


@pytest.mark.parametrize("eos", [None, *range(8)])
def test_every_stop_at_every_offset_alone_and_paired(eos, known, llama, monkeypatch):
    full, pieces = known
    # The id that ends the reply is the second of the model's EOS ids.
    monkeypatch.setattr(llama, "eos_ids", {tiny.EOS, *([] if eos is None else [full.reply[eos]])})
    cases = list(product([None, *range(1, 8)], [*range(8), LENGTH - 1]))
    params = [
        SamplingParams(cap + 1, 1.0, seed=full.seed, stop=stop and pieces[stop - 1] + pieces[stop], logprobs=2)
        for stop, cap in cases
    ]
    plain = tiny.decode(llama, None, [PROMPT] * len(cases), params, max_batch_size=99)
    drafted = tiny.decode(llama, tiny.Oracle([full], 4, decoys=True), [PROMPT] * len(cases), params)
    assert list(map(fields, drafted)) == list(map(fields, plain))

    for (stop, cap), request in zip(cases, drafted, strict=True):
        end = min(offset for offset in (eos, stop, cap) if offset is not None)
        assert request.reply == full.reply[: end + 1]
        assert ranks(request) == ranks(full)[: end + 1]
        assert request.finish_reason == ("stop" if end in (eos, stop) else "length")
        assert request.text == "".join(pieces[: end if end == eos else end - 1 if end == stop else end + 1])
        assert sum(tokens * steps for tokens, steps in request.acceptance.steps.items()) == end


def test_stop_ids_and_keeping_the_stop(known, llama):
    full, pieces = known
    base = SamplingParams(LENGTH, 1.0, seed=full.seed)
    by_id, by_text = replace(base, stop_token_ids=[full.reply[3]]), replace(base, stop=["never", pieces[3]])
    params = [replace(p, include_stop_str_in_output=keep) for p in (by_id, by_text) for keep in (False, True)]
    found = tiny.decode(llama, tiny.Oracle([full]), [PROMPT] * 4, params)
    assert [request.text for request in found] == ["".join(pieces[:3]), "".join(pieces[:4])] * 2
    assert [request.stop_reason for request in found] == [full.reply[3]] * 2 + [pieces[3]] * 2


def test_a_reply_ends_with_the_context(llama):
    engine = Engine(llama, tiny.RandomDrafter())
    (request,) = engine.complete([engine.request([7] * 317, SamplingParams(50, ignore_eos=True))])
    assert (len(request.reply), request.finish_reason) == (3, "length")


def test_end_id_takes_the_place_of_eos(known, llama, monkeypatch):
    full, _ = known
    monkeypatch.setattr(llama, "eos_ids", {full.reply[1]})
    params = SamplingParams(LENGTH, 1.0, seed=full.seed, end_id=full.reply[3])
    ended, ignored = tiny.decode(llama, tiny.Oracle([full]), [PROMPT] * 2, [params, replace(params, ignore_eos=True)])
    assert (ended.reply, ended.finish_reason, ignored.reply) == (full.reply[:4], "stop", full.reply)


@pytest.mark.parametrize("overlap", [False, True])
def test_min_tokens_holds_back_every_stop_up_to_its_offset(overlap, known, llama):
    full, pieces = known
    stops = [{"end_id": full.reply[3]}, {"stop_token_ids": [full.reply[3]]}, {"stop": pieces[2] + pieces[3]}]
    params = [SamplingParams(LENGTH, 1.0, seed=full.seed, min_tokens=n, **stop) for n in (3, 4) for stop in stops]
    found = tiny.decode(llama, None if overlap else tiny.Oracle([full]), [PROMPT] * 6, params, overlap=overlap)
    assert [request.reply for request in found[:3]] == [full.reply[:4]] * 3
    assert all(r.reply[:3] == full.reply[:3] and r.reply[3] != full.reply[3] for r in found[3:5])
    assert found[5].text == full.text
