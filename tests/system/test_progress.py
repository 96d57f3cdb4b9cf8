from unittest import mock

from reptile.system import progress
from reptile.system.progress import report_phase, report_progress
from tests.support.commands import wait_until


def test_report_phase_is_silent_for_short_phase(capsys):
    with report_phase("Short"):
        pass
    assert capsys.readouterr().err == ""


def test_report_phase_logs_during_long_phase(monkeypatch, capsys):
    monkeypatch.setattr(progress, "FIRST_MESSAGE_SECONDS", 0.01)
    with report_phase("Long"):
        assert wait_until(lambda: capsys.readouterr().err).startswith("Long, ")


def test_report_progress_excludes_start_up_from_remaining_time(capsys, monkeypatch):
    clock = mock.Mock()
    clock.monotonic.return_value = 0
    monkeypatch.setattr(progress, "time", clock)
    with report_progress("Working", 101) as update_progress:
        for seconds, completed_count in ((60, 1), (65, 51)):
            clock.monotonic.return_value = seconds
            update_progress(completed_count)
    assert capsys.readouterr().err.strip() == "Working 51/101  10.0/s  0:00:05 left"
