"""Ray's private switches still exist, and Ray still reads them."""

import inspect

from ray._private import ray_constants, services, worker

from reptile.distributed import ray_private_api


def test_restrict_to_loopback_overrides_switch_that_ray_reads():
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    with ray_private_api.restrict_to_loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER


def test_restrict_to_loopback_restores_switch(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_private_api.restrict_to_loopback():
        pass
    assert ray_constants.ENABLE_RAY_CLUSTER


def test_disable_worker_logs_overrides_switch_that_ray_reads():
    assert "not _worker_logs_enabled" in inspect.getsource(worker)
    with ray_private_api.disable_worker_logs():
        assert not worker._worker_logs_enabled


def test_disable_uv_runtime_env_overrides_switch_that_ray_reads():
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker)
    with ray_private_api.disable_uv_runtime_env():
        assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV


def test_reset_token_cache_finds_ray_method():
    ray_private_api.reset_token_cache()
