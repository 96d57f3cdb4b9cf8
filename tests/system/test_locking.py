"""Leases on a mock object store, with delays injected where two drivers could race."""

import asyncio
import json
import socket
import threading
import time
from contextlib import ExitStack
from unittest import mock

import psutil
import pytest
import s3fs
from botocore.exceptions import ClientError, EndpointConnectionError

from reptile import RunError, UserError
from reptile.system import locking
from reptile.system.files import resolve_path
from reptile.system.locking import is_directory_locked, lock_directory
from tests.support.commands import wait_until


@pytest.fixture
def directory(bucket):
    return resolve_path(f"{bucket}/run")


def intercept_requests(monkeypatch, hook):
    """Await `hook(method)` before each request to S3."""
    call_s3 = s3fs.S3FileSystem._call_s3

    async def call_with_hook(self, method, *arguments, **options):
        await hook(method)
        return await call_s3(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call_with_hook)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(call_with_hook))


def expire_leases(monkeypatch):
    future_time = time.time() + 2 * locking.LEASE_SECONDS
    monkeypatch.setattr(locking, "time", mock.Mock(time=lambda: future_time))


def write_lease_of_missing_process(directory, host):
    holder = {"host": host, "pid": max(psutil.pids()) + 1000, "renewed": time.time()}
    (directory / "leases" / "000000001.json").write_text(json.dumps(holder))


def test_lock_directory_rejects_second_holder(directory):
    with (
        lock_directory(directory),
        pytest.raises(UserError, match="Another driver"),
        lock_directory(directory),
    ):
        pass


def test_verify_lock_raises_after_takeover_of_expired_lease(directory, monkeypatch):
    with lock_directory(directory) as verify_lock:
        expire_leases(monkeypatch)
        with lock_directory(directory), pytest.raises(RunError, match="taken over"):
            verify_lock()


def test_lease_is_held_by_invisible_process_with_same_hostname(directory):
    write_lease_of_missing_process(directory, socket.gethostname() + " another-namespace")
    assert is_directory_locked(directory)


def test_lease_identifies_more_than_hostname(directory):
    write_lease_of_missing_process(directory, socket.gethostname())
    assert is_directory_locked(directory)


def test_lease_is_free_when_local_holder_has_exited(directory):
    with lock_directory(directory):
        [lease] = directory.rglob("*.json")
    write_lease_of_missing_process(directory, json.loads(lease.read_text())["host"])
    assert not is_directory_locked(directory)


def test_lock_directory_reports_holder_on_conflicting_write(directory, monkeypatch):
    response = {
        "Error": {"Code": "ConditionalRequestConflict", "Message": "A write is in progress."},
        "ResponseMetadata": {"HTTPStatusCode": 409},
    }

    async def reject_writes(method):
        if method == "put_object":
            raise s3fs.errors.translate_boto_error(ClientError(response, method))

    intercept_requests(monkeypatch, reject_writes)
    with pytest.raises(UserError, match="Another driver"), lock_directory(directory):
        pass


def test_lease_is_renewed_after_lost_connection(directory, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.2)
    with lock_directory(directory):
        [lease] = directory.rglob("*.json")
        error = EndpointConnectionError(endpoint_url=str(directory))
        with mock.patch.object(type(lease), "open", side_effect=error) as open_lease:
            wait_until(lambda: open_lease.called)
        stale_content = lease.fs.cat_file(lease.path)
        assert wait_until(lambda: lease.fs.cat_file(lease.path) != stale_content, 20)


@pytest.mark.slow
def test_verify_lock_succeeds_during_concurrent_renewal(directory, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 0.08)
    methods = []

    async def delay_reads(method):
        methods.append(method)
        if method in ("get_object", "list_objects_v2"):
            await asyncio.sleep(0.02 + 0.06 * (len(methods) % 3))

    with lock_directory(directory) as verify_lock:
        intercept_requests(monkeypatch, delay_reads)
        for _ in range(12):
            verify_lock()
    assert methods.count("put_object") > 3


def test_lock_directory_admits_one_of_two_racing_takeovers(directory, monkeypatch):
    outcomes = []
    slow_driver_has_read = threading.Event()
    fast_driver_has_finished = threading.Event()

    async def delay_first_write(method):
        if method.startswith(("put", "delete")) and not slow_driver_has_read.is_set():
            slow_driver_has_read.set()
            await asyncio.to_thread(fast_driver_has_finished.wait, 20)

    def try_acquire(stack):
        try:
            stack.enter_context(lock_directory(directory))
            outcomes.append("acquired")
        except UserError:
            outcomes.append("rejected")

    with ExitStack() as stack:
        stack.enter_context(lock_directory(directory))
        expire_leases(monkeypatch)
        intercept_requests(monkeypatch, delay_first_write)
        slow_driver = threading.Thread(target=try_acquire, args=[stack])
        slow_driver.start()
        assert slow_driver_has_read.wait(20)
        try_acquire(stack)
        fast_driver_has_finished.set()
        slow_driver.join()
    assert outcomes == ["acquired", "rejected"]


def test_lock_directory_is_free_immediately_after_release(directory):
    for _ in range(3):
        with lock_directory(directory) as verify_lock:
            verify_lock()
    assert len(list(directory.rglob("*.json"))) == 1
