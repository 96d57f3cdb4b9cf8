"""After any fault, a run ends with the same weights as a run with none.

The fixtures `killed_run`, `interrupted_runs` and `recovered_run` continue one run in that order,
and each records what its stage observed.
"""

import signal
import sys
from types import SimpleNamespace

import pytest

from reptile.system.files import resolve_path
from tests.support.cluster import (
    WORKER_FAILURE_MESSAGE,
    DriverProcess,
    find_tagged_processes,
    find_worker_actors,
    start_loopback_cluster,
)
from tests.support.commands import run_reptile, run_reptile_json, wait_until

pytestmark = pytest.mark.ray

CHECKPOINT_EVERY_STEP = "--set=cluster.checkpoint_seconds=0"
INTERRUPT_STEPS = {signal.SIGINT: 30, signal.SIGTERM: 40}
SIGNAL_AT_STEP_PROGRAM = """
import os
from pipeline.cli import main
from reptile.distributed.executor import RayExecutor

compute_deltas = RayExecutor.compute_deltas

def compute_deltas_then_signal(executor, state):
    deltas = compute_deltas(executor, state)
    if state.step == {step}:
        os.killpg(0, {signal_number})  # The whole group, as a terminal or a job manager does.
    return deltas

RayExecutor.compute_deltas = compute_deltas_then_signal
main()
"""


@pytest.fixture(scope="module")
def killed_run(train_arguments, tmp_path_factory):
    """Start a second driver while the first is suspended, then kill the first."""
    run_directory = tmp_path_factory.mktemp("faults") / "run"
    with DriverProcess(run_directory, *train_arguments, CHECKPOINT_EVERY_STEP) as driver:
        driver.wait_for_checkpoint()
        driver.process.send_signal(signal.SIGSTOP)
        second_driver = run_reptile(
            "train", *train_arguments, "--out", run_directory, expected_status=2
        )
    return SimpleNamespace(
        directory=run_directory, tag=driver.tag, second_driver_log=second_driver.stderr
    )


@pytest.fixture(scope="module")
def interrupted_runs(killed_run, train_arguments):
    """Resume once for each signal. No checkpoint is due, so only the signal can save one."""
    outcomes = {}
    for signal_number, step in INTERRUPT_STEPS.items():
        source = SIGNAL_AT_STEP_PROGRAM.format(signal_number=int(signal_number), step=step)
        program = [sys.executable, "-c", source]
        with DriverProcess(killed_run.directory, *train_arguments, program=program) as driver:
            outcomes[signal_number] = SimpleNamespace(
                exit_status=driver.process.wait(),
                checkpoint_step=driver.checkpoint_step,
                log=driver.log,
                remaining_processes=find_tagged_processes(driver.tag),
            )
    return outcomes


def signal_worker_and_wait_for_failure(driver, signal_number):
    wait_until(lambda: find_worker_actors([driver.process.pid]))
    driver.wait_for_checkpoint()
    failure_count = driver.log.count(WORKER_FAILURE_MESSAGE)
    find_worker_actors([driver.process.pid])[0].send_signal(signal_number)
    wait_until(lambda: driver.log.count(WORKER_FAILURE_MESSAGE) > failure_count)


@pytest.fixture(scope="module")
def recovered_run(killed_run, interrupted_runs, train_arguments):
    """Truncate the newest checkpoint and resume; then kill one worker and suspend the next."""
    corrupt_path = max(killed_run.directory.glob("checkpoints/*.h5"))
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-100])
    options = [CHECKPOINT_EVERY_STEP, "--workers=1", "--set=cluster.timeout_seconds=3"]
    with DriverProcess(killed_run.directory, *train_arguments, *options) as driver:
        signal_worker_and_wait_for_failure(driver, signal.SIGKILL)
        signal_worker_and_wait_for_failure(driver, signal.SIGSTOP)
        return SimpleNamespace(
            result=driver.wait_for_result(),
            log=driver.log,
            corrupt_path=corrupt_path,
            remaining_processes=find_tagged_processes(driver.tag),
        )


def test_train_rejects_second_driver_of_same_run(killed_run):
    assert "Another driver" in killed_run.second_driver_log


def test_train_leaves_no_processes_after_driver_is_killed(killed_run):
    wait_until(lambda: not find_tagged_processes(killed_run.tag), timeout_seconds=30)


@pytest.mark.parametrize("signal_number", INTERRUPT_STEPS, ids=lambda number: number.name)
def test_train_saves_last_complete_step_on_signal(interrupted_runs, signal_number):
    assert interrupted_runs[signal_number].checkpoint_step == INTERRUPT_STEPS[signal_number]


@pytest.mark.parametrize("signal_number", INTERRUPT_STEPS, ids=lambda number: number.name)
def test_train_exits_cleanly_on_signal(interrupted_runs, signal_number):
    outcome = interrupted_runs[signal_number]
    assert outcome.exit_status == 130, outcome.log
    assert "Traceback" not in outcome.log
    assert outcome.remaining_processes == []


def test_train_reports_corrupt_checkpoint(recovered_run):
    assert f"{recovered_run.corrupt_path.name} is corrupt" in recovered_run.log


def test_train_reports_hung_worker(recovered_run):
    assert "failed (timed out)" in recovered_run.log


def test_train_leaves_no_processes_after_worker_failures(recovered_run):
    assert recovered_run.remaining_processes == []


def test_train_gives_reference_weights_after_all_faults(recovered_run, reference_run):
    assert recovered_run.result["weights_sha256"] == reference_run["weights_sha256"]


def test_train_gives_reference_weights_after_only_node_is_replaced(
    train_arguments, reference_run, tmp_path
):
    with start_loopback_cluster() as cluster:
        cluster.add_node()
        arguments = [*train_arguments, "--address", cluster.address, CHECKPOINT_EVERY_STEP]
        with DriverProcess(tmp_path, *arguments, env=cluster.env) as driver:
            driver.wait_for_checkpoint()
            cluster.remove_node()
            wait_until(lambda: WORKER_FAILURE_MESSAGE in driver.log)
            cluster.add_node()
            assert driver.wait_for_result()["weights_sha256"] == reference_run["weights_sha256"]


def test_train_stops_without_model_on_divergence(train_arguments, tmp_path):
    options = ["--set=inner.optimizer=sgd", "--set=inner.rate=1e30", "--workers=1"]
    process = run_reptile("train", *train_arguments, *options, "--out", tmp_path, expected_status=1)
    assert "not finite" in process.stderr
    assert not (tmp_path / "model.h5").exists()


def test_train_resumes_on_s3_after_driver_is_killed(
    train_arguments, reference_run, drawing_directory, bucket
):
    store_url = f"{bucket}/store.h5"
    run_url = f"{bucket}/run"
    run_reptile("build", drawing_directory, "-o", store_url)
    arguments = [store_url, *train_arguments[1:], "--workers=1"]

    def has_checkpoint():
        return any(resolve_path(run_url).glob("checkpoints/*.h5"))

    with DriverProcess(run_url, *arguments, CHECKPOINT_EVERY_STEP) as driver:
        wait_until(lambda: has_checkpoint() or not driver.is_running)
        assert driver.is_running, driver.log
    expected_sha256 = reference_run["weights_sha256"]
    with DriverProcess(run_url, *arguments) as driver:
        assert driver.wait_for_result()["weights_sha256"] == expected_sha256
        assert "Resuming" in driver.log
    assert run_reptile_json("inspect", run_url)["weights_sha256"] == expected_sha256


def test_train_reports_missing_bucket(train_arguments, bucket):
    process = run_reptile("train", *train_arguments, "--out", "s3://nowhere/run", expected_status=2)
    assert "bucket does not exist" in process.stderr.splitlines()[-1]
