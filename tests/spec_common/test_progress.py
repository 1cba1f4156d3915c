from spec_common import console


def test_a_log_gives_no_time_left_until_it_is_known(monkeypatch, capsys):
    monkeypatch.setattr(console, "PROGRESS_LOG_SECONDS", -1)
    console.run_clock.reset()
    with console.progress("Training", 30) as advance:
        advance(10)
        advance(10)
    first, second, *_ = capsys.readouterr().err.splitlines()
    assert first.strip() == "Training: 10 of 30"
    assert second.startswith("Training: 20 of 30, ") and "left" in second
