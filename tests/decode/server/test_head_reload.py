"""Heads are loaded on a signal or from a watched link, whenever those come."""

import os
import signal
from threading import current_thread
from unittest.mock import Mock

from decode.server import head_reload
from tests.support.gate import until


def test_a_link_that_appears_during_a_look_is_loaded_once_from_its_target(tmp_path, monkeypatch):
    link = tmp_path / "head"
    published = tmp_path.resolve() / "published"
    published.mkdir()
    realpath = os.path.realpath

    def resolve_then_publish(path, **options):
        try:
            return realpath(path, **options)
        finally:
            if not link.is_symlink():
                link.symlink_to(published)

    monkeypatch.setattr(os.path, "realpath", resolve_then_publish)
    monkeypatch.setattr(head_reload, "WATCH_SECONDS", 0.005)
    loaded = []
    with head_reload.watching_head(link, loaded.append, Mock()):
        until(lambda: str(published) in loaded)
    assert loaded == [str(published)]


def test_no_load_is_still_under_way_when_the_server_ends():
    threads = []
    with head_reload.reloading_on_sighup(lambda: threads.append(current_thread()), Mock()):
        signal.raise_signal(signal.SIGHUP)
    assert [thread.is_alive() for thread in threads] == [False]
