"""The scheduler and the page pool allocate, share and evict KV cache pages. No model is needed."""

import torch

from decode import SamplingParams
from decode.core.request import Request
from decode.engine.scheduling.scheduler import Scheduler
from decode.kv_cache.cache import PagedCache
from decode.kv_cache.page_pool import SPARE_PAGE, PagePool

PAGE_SIZE = 4


def make_scheduler(pages, prefix_caching=True):
    cache = PagedCache([], pages, PAGE_SIZE, torch.float32)
    return Scheduler(cache, max_batch_size=4, num_lookahead_slots=1, prefix_caching=prefix_caching)


def make_request(prompt):
    return Request(prompt, SamplingParams(max_tokens=50), None, set(), room=100)


def submit(scheduler, prompt):
    request = make_request(prompt)
    scheduler.waiting.append(request)
    scheduler.admit()
    return request


def prefill(scheduler, request):
    request.num_computed_tokens = len(request.tokens)
    scheduler.publish(request)


def test_the_spare_page_is_never_handed_out():
    pool = PagePool(3)
    pages = pool.take(3)
    assert SPARE_PAGE not in pages
    assert pool.free == 0


def test_a_shared_page_is_free_only_after_its_last_release():
    pool = PagePool(1)
    pages = pool.take(1)
    pool.share(pages)
    pool.release(pages)
    assert pool.free == 0
    pool.release(pages)
    assert pool.free == 1


def test_the_end_of_a_cached_text_is_evicted_before_its_start():
    pool = PagePool(3, max_idle_pages=2)
    pages = pool.take(3)
    for page, key in zip(pages, [b"start", b"middle", b"end"], strict=True):
        pool.publish(page, key)
    pool.release(pages)
    assert set(pool.by_key) == {b"start", b"middle"}
    pool.take(2)
    assert set(pool.by_key) == {b"start"}


def test_a_cached_page_is_shared_only_if_the_token_after_it_agrees():
    scheduler = make_scheduler(pages=20)
    first = submit(scheduler, list(range(10)))
    prefill(scheduler, first)
    same = submit(scheduler, list(range(10)))
    diverging = submit(scheduler, [*range(8), 50, 51])
    assert same.pages[:2] == first.pages[:2]
    assert same.num_cached_tokens == 9 and scheduler.page_copies == {same.pages[2]: first.pages[2]}
    assert diverging.num_cached_tokens == PAGE_SIZE


def test_no_page_is_shared_without_prefix_caching():
    scheduler = make_scheduler(pages=20, prefix_caching=False)
    prefill(scheduler, submit(scheduler, list(range(10))))
    assert submit(scheduler, list(range(10))).num_cached_tokens == 0


def test_a_request_that_does_not_fit_holds_up_those_behind_it():
    scheduler = make_scheduler(pages=5)
    running = submit(scheduler, [1] * 7)
    large = submit(scheduler, [2] * 11)
    small = submit(scheduler, [3])
    assert scheduler.running == [running]
    assert list(scheduler.waiting) == [large, small]


def test_growth_is_all_or_nothing_and_the_newest_request_is_preempted():
    scheduler = make_scheduler(pages=3)
    older = submit(scheduler, [1, 2, 3])
    newer = submit(scheduler, [4, 5, 6])
    assert not scheduler.grow([older, newer], ahead=PAGE_SIZE)
    assert len(older.pages) == len(newer.pages) == 1
    scheduler.preempt()
    assert list(scheduler.waiting) == [newer]
    assert scheduler.grow([older], ahead=PAGE_SIZE)


def test_a_request_waits_for_the_prefix_that_another_is_prefilling_and_holds_up_nobody():
    scheduler = make_scheduler(pages=20)
    first, twin, other = (submit(scheduler, prompt) for prompt in (list(range(10)), list(range(10)), [7] * 10))
    assert scheduler.running == [first, other]
    prefill(scheduler, first)
    scheduler.admit()
    assert twin.num_uncomputed_tokens == 1


def test_the_drafter_catches_up_on_a_shared_page_once():
    scheduler = make_scheduler(pages=20)
    first = submit(scheduler, list(range(10)))
    prefill(scheduler, first)
    twin = submit(scheduler, list(range(10)))
    assert scheduler.missed_by_drafter([first, twin]) == {first: range(10), twin: range(8, 9)}
    scheduler.record_drafter_caught_up(first)
    assert scheduler.missed_by_drafter([first, twin]) == {twin: range(8, 9)}
