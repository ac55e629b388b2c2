from jspec.common import console


def test_a_logs_time_left_comes_from_the_pace_after_compiling(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(console._console, "get_time", lambda: now)
    with console.progress("Writing", 100) as update:
        for now, done in ((1000, 10), (1030, 40), (1031, 41)):  # noqa: B007
            update(done, "[red]loss[/]")
    assert capsys.readouterr().err == "Writing: 40/100, about 01:00 left. [red]loss[/]\n"
