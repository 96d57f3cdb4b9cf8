"""`submit` and `fetch` against a loopback cluster, and their jobs on its head node."""

import json
import random
import shutil
from types import SimpleNamespace
from unittest import mock

import openpyxl
import pytest
from ray.job_submission import JobSubmissionClient

from pipeline import head_node_jobs, submit
from reptile import Model, UserError
from reptile.distributed.jobs import JobClient
from reptile.system.locking import lock_directory
from reptile.training.run_directory import REPORT_FILE
from tests.support.cluster import make_unauthorized_environment, start_loopback_cluster
from tests.support.commands import TINY_SETTINGS, run_reptile, run_reptile_json

# Both names need quoting in the job's shell command.
STORE_NAME = "only here.h5"
RUN_NAME = "my $(run)"


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster(include_dashboard=True) as cluster:
        cluster.add_node(num_cpus=2)
        cluster.add_node()
        yield cluster


@pytest.fixture(scope="module")
def submitted_run(cluster, train_arguments, store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("client")
    shutil.copy(store.path, directory / STORE_NAME)
    # --address must take precedence over RAY_ADDRESS.
    env = cluster.env | {"HOME": str(directory), "RAY_ADDRESS": "http://127.0.0.1:9"}
    arguments = ["submit", "--address", cluster.dashboard_url, "--"]
    arguments += ["train", STORE_NAME, *train_arguments[1:], "--out", RUN_NAME, "--json"]
    process = run_reptile(*arguments, env=env, cwd=directory)
    return SimpleNamespace(
        directory=directory,
        env=env,
        arguments=arguments,
        result=json.loads(process.stdout),
        log=process.stderr,
    )


def test_submit_gives_same_weights_as_local_run(submitted_run, reference_run):
    assert submitted_run.result["weights_sha256"] == reference_run["weights_sha256"]


def test_submit_streams_job_log_once(submitted_run):
    assert submitted_run.log.count("Workers: 3") == 1


def test_submit_omits_summary_from_job_log(submitted_run):
    assert "Trained on" not in submitted_run.log


def test_submit_keeps_checkpoints_on_head_node(cluster, submitted_run):
    assert (cluster.home / "reptile" / RUN_NAME / "checkpoints").is_dir()


def test_submit_fetches_usable_model(submitted_run, reference_run):
    score = run_reptile_json("evaluate", RUN_NAME, STORE_NAME, cwd=submitted_run.directory)
    assert score == pytest.approx(reference_run["held_out"][0])


def test_submit_replicates_store_to_node_caches(cluster, submitted_run, store):
    assert (cluster.home / "head" / "copies" / f"{store.checksum}.h5").exists()
    assert list(cluster.home.glob(f"node*/copies/{store.checksum}.h5"))


def test_submit_exits_with_status_of_failed_job(submitted_run):
    process = run_reptile(
        *submitted_run.arguments,
        "--seed=3",
        env=submitted_run.env,
        cwd=submitted_run.directory,
        expected_status=2,
    )
    assert "seed was 0" in process.stderr


def write_xlsx_manifest(path, image_directory):
    """Write a manifest whose `label` column is constant, so it needs data.label_column."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["scan", "label", "glyph"])
    for image_path in sorted(image_directory.rglob("*.png")):
        class_name = "-".join(image_path.parent.parts[-2:])
        workbook.active.append([str(image_path), "reviewed", class_name])
    workbook.save(path)
    return path


@pytest.fixture(scope="module")
def detached_run(cluster, drawing_directory, tmp_path_factory):
    """Submit an .xlsx manifest with a store of several parts, detach, and fetch the run."""
    directory = tmp_path_factory.mktemp("detached")
    manifest_path = write_xlsx_manifest(directory / "labels.xlsx", drawing_directory)
    address = cluster.dashboard_url
    overrides = TINY_SETTINGS | {"meta.steps": 2, "data.size": 16, "cluster.workers": 1}
    overrides |= {"data.path_column": "scan", "data.label_column": "glyph"}
    with mock.patch.object(submit, "STORE_PART_BYTES", 100_000):
        submission = submit.submit_training_job(
            address, str(manifest_path), None, overrides, None, "detached", detach=True
        )
    assert JobClient(address).follow_job(submission["job"], print) == 0
    result = run_reptile_json(
        "fetch", "--address", address, submission["run"], cwd=directory, env=cluster.env
    )
    return SimpleNamespace(directory=directory / "detached", result=result)


def test_fetch_copies_detached_run_of_multipart_store(detached_run):
    model = Model.load(detached_run.directory)
    assert model.weights_sha256 == detached_run.result["weights_sha256"]


def test_submit_passes_manifest_columns_to_job(detached_run):
    data_config = Model.load(detached_run.directory).recipe.data
    assert (data_config.path_column, data_config.label_column) == ("scan", "glyph")


def test_fetch_run_copies_files_over_websocket_limit_without_streaming(
    cluster, reference_run, tmp_path, monkeypatch
):
    run_directory = shutil.copytree(reference_run["run"], cluster.home / "reptile" / "large")
    incompressible_content = random.Random(0).randbytes(5 << 20)
    (run_directory / REPORT_FILE).write_bytes(incompressible_content)
    monkeypatch.delattr(JobSubmissionClient, "tail_job_logs")
    submit.fetch_run(cluster.dashboard_url, "large", tmp_path)
    assert (tmp_path / REPORT_FILE).read_bytes() == incompressible_content


@pytest.mark.parametrize("token", ["wrong", None])
def test_submit_reports_invalid_token(cluster, train_arguments, tmp_path, token):
    env = make_unauthorized_environment(cluster, tmp_path, token)
    arguments = ["--address", cluster.dashboard_url, "--", "train", *train_arguments]
    process = run_reptile("submit", *arguments, env=env, cwd=tmp_path, expected_status=2)
    assert "the token is wrong or missing" in process.stderr


def test_archive_run_reports_missing_run(tmp_path):
    with pytest.raises(UserError, match="no job is writing"):
        head_node_jobs.archive_run(str(tmp_path))


def test_archive_run_reports_running_job(tmp_path):
    with lock_directory(tmp_path), pytest.raises(UserError, match="still running"):
        head_node_jobs.archive_run(str(tmp_path))
