"""Tests that messages of unexpected exceptions, which may contain user ids, are redacted."""

import pytest

from harness.decoding import find_files_containing
from harness.projects import Project
from nightrec.schemas.errors import CrashError
from nightrec.tasks.ingest import tasks


@pytest.mark.parametrize("error_class", [ValueError, AttributeError])
def test_crash_message_is_omitted_from_logs_alerts_and_stored_files(
    alerts, tmp_path, monkeypatch, caplog, capfd, error_class
):
    project = Project.create_shop(tmp_path, schedule={"notify": "custom-webhook/on-call"})
    message = "could not convert alice"

    def raise_error(*_):
        raise error_class(message)

    monkeypatch.setattr(tasks, "ingest_logs", raise_error)
    with pytest.raises(CrashError) as raised:
        project.run()

    (alert,) = alerts
    assert f"{error_class.__name__} in raise_error" in alert
    assert "alice" not in " ".join([alert, str(raised.value), caplog.text, *capfd.readouterr()])
    assert find_files_containing(project.store, "alice") == []
