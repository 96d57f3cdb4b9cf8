from unittest import mock

import pytest
from ray.job_submission import JobStatus

from reptile import RunError, UserError
from reptile.distributed import jobs
from reptile.distributed.jobs import JobClient

MOCK_ADDRESS = "http://127.0.0.1:9"


@pytest.fixture
def ray_client(monkeypatch):
    """The mock that replaces Ray's client. Its jobs succeed by default."""
    client = mock.Mock()
    client.get_job_info.return_value.status = JobStatus.SUCCEEDED
    monkeypatch.setattr(jobs, "_TimeoutJobClient", lambda address: client)
    monkeypatch.setattr(jobs, "_POLL_INTERVAL_SECONDS", 0)
    return client


def test_job_client_rejects_address_without_scheme():
    with pytest.raises(UserError, match="dashboard's URL"):
        JobClient("127.0.0.1:8265")


def test_follow_job_writes_log_once_across_lost_connections(ray_client):
    connections = [["one ", "two ", ConnectionError()], [ConnectionError()], ["one t", "wo three "]]

    async def tail_job_logs(job_id):
        for chunk in connections.pop(0):
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    ray_client.tail_job_logs = tail_job_logs
    ray_client.get_job_logs.return_value = "one two three four"
    written_chunks = []
    assert JobClient(MOCK_ADDRESS).follow_job("job", written_chunks.append) == 0
    assert "".join(written_chunks) == "one two three four"


def test_follow_job_raises_after_repeated_connection_failures(ray_client):
    ray_client.tail_job_logs.side_effect = ConnectionError()
    with pytest.raises(UserError, match="Cannot reach a Ray dashboard"):
        JobClient(MOCK_ADDRESS).follow_job("job", print)


def test_run_helper_job_reports_why_job_never_started(ray_client):
    details = ray_client.get_job_info.return_value
    details.status = JobStatus.FAILED
    details.driver_exit_code = None
    details.message = "runtime_env setup failed"
    ray_client.get_job_logs.return_value = ""
    with pytest.raises(RunError, match="runtime_env setup failed"):
        JobClient(MOCK_ADDRESS).run_helper_job("module", [], {})
