"""Each stage as a job on a loopback cluster that loses a node, with its data in a mock bucket."""

import json
import subprocess
import tempfile
from types import SimpleNamespace

import pytest

import reptile
from pipeline import submit_stage
from pipeline.job_output import OutputDecoder, open_encoded_output
from reptile import Store, UserError
from tests.support.bucket import start_mock_bucket, upload_directory
from tests.support.cluster import find_worker_actors, get_raylet_pid, start_loopback_cluster
from tests.support.commands import REPTILE_EXECUTABLE, run_reptile_json, wait_until
from tests.support.images import write_drawings


@pytest.fixture(scope="module")
def module_bucket():
    with start_mock_bucket() as url:
        yield url


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_drawings(tmp_path_factory.mktemp("set"), character_count=10, drawing_count=6)


@pytest.fixture(scope="module")
def prefix(module_bucket, directory):
    return upload_directory(directory, module_bucket)


@pytest.fixture(scope="module")
def local_store(directory, tmp_path_factory):
    return reptile.build(directory, tmp_path_factory.mktemp("local") / "store.h5")


@pytest.fixture(scope="module")
def cluster(module_bucket):  # the nodes inherit the bucket's address
    with start_loopback_cluster(include_dashboard=True) as cluster:
        add_isolated_node(cluster)
        yield cluster


def add_isolated_node(cluster):
    """Add a node with its own temp_dir, since each node deletes and unpacks the job's files."""
    cluster.add_node(temp_dir=tempfile.mkdtemp(prefix="n", dir=cluster.home))


def submit_and_kill_node(cluster, directory, *arguments, is_ready=lambda: True):
    """Submit a command, and kill one of two nodes once it has a worker and `is_ready()`."""
    add_isolated_node(cluster)
    command = [REPTILE_EXECUTABLE, "submit", "--address", cluster.dashboard_url, "--"]
    command += [*map(str, arguments), "--workers=2", "--json"]
    output_path = directory / "stdout"
    log_path = directory / "stderr"
    with output_path.open("w") as output_file, log_path.open("w") as log_file:
        process = subprocess.Popen(
            command, stdout=output_file, stderr=log_file, env=cluster.env, cwd=directory
        )
    try:
        raylet_pid = get_raylet_pid(cluster.nodes[-1])
        wait_until(
            lambda: process.poll() is not None or (is_ready() and find_worker_actors([raylet_pid]))
        )
        assert process.poll() is None, log_path.read_text()
        cluster.remove_node(-1)
        assert process.wait(300) == 0, log_path.read_text()
    finally:
        process.kill()
    return SimpleNamespace(result=json.loads(output_path.read_text()), log=log_path.read_text())


@pytest.fixture(scope="module")
def submitted_build(cluster, prefix, tmp_path_factory):
    return submit_and_kill_node(
        cluster,
        tmp_path_factory.mktemp("client"),
        *("build", prefix, "-o", f"{prefix}.h5"),
        is_ready=lambda: any(cluster.home.glob("head/stores/.reptile-*/*.inputs")),
    )


def test_submit_build_gives_local_checksum(submitted_build, local_store):
    assert submitted_build.result["checksum"] == local_store.checksum


def test_submit_build_uploads_local_bytes(submitted_build, local_store):
    uploaded_store = Store.open(submitted_build.result["path"])
    assert uploaded_store.path.read_bytes() == local_store.path.read_bytes()


def test_submit_build_reports_device_and_workers(submitted_build):
    assert "Device: CPU.\nWorkers: 2" in submitted_build.log


def test_submit_train_gives_local_weights(
    cluster, module_bucket, store, train_arguments, reference_run, tmp_path
):
    store_uri = f"{upload_directory(store.path.parent, module_bucket)}/{store.path.name}"
    job = submit_and_kill_node(cluster, tmp_path, "train", store_uri, *train_arguments[1:])
    assert job.result["weights_sha256"] == reference_run["weights_sha256"]


def test_submit_predict_gives_local_predictions(cluster, prefix, directory, tmp_path):
    classifier = reptile.Classifier(adapt=False).fit_folder(directory)
    classifier.save(tmp_path / "local.h5")
    job = submit_and_kill_node(cluster, tmp_path, "predict", prefix, "--classifier=local.h5")
    paths = [row["path"].replace(prefix, str(directory)) for row in job.result]
    assert paths == sorted(map(str, directory.rglob("*.png")))
    expected = classifier.judge(paths)
    assert [row["label"] for row in job.result] == [prediction.label for prediction in expected]
    assert [row["probability"] for row in job.result] == pytest.approx(
        [prediction.probability for prediction in expected], abs=1e-4
    )


def test_evaluate_on_cluster_gives_local_score_of_local_files(cluster, directory, tmp_path):
    arguments = [
        "evaluate",
        "handwriting",
        directory,
        "--episodes=20",
        "--address",
        cluster.address,
    ]
    score = run_reptile_json(*arguments, env=cluster.env | {"REPTILE_CACHE": str(tmp_path)})
    assert score == pytest.approx(reptile.evaluate("handwriting", directory, episodes=20).to_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build images -o local.h5", "--output local.h5 is a local path"),
        ("evaluate model data --save-episodes=local.h5", "--save-episodes local.h5 is a local"),
        ("predict images --sort-into=sorted", "--sort-into cannot be submitted"),
        ("predict images --address=auto", "Remove predict's --address"),
    ],
)
def test_submit_rejects_stage_arguments(invoke_command, arguments, message):
    with pytest.raises(UserError, match=message):
        invoke_command("submit", "--address=http://127.0.0.1:9", "--", *arguments.split())


def test_upload_inputs_rejects_large_directory(drawing_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(submit_stage, "MAX_UPLOAD_BYTES", 100)
    with pytest.raises(UserError, match="Copy them to a bucket"):
        submit_stage._upload_inputs(None, [str(drawing_directory)], tmp_path)


def test_output_decoder_separates_streams_split_anywhere(capsys):
    expected_output = "α,b\n" * 50_000  # noqa: RUF001
    with open_encoded_output() as output_file:
        output_file.write(expected_output)
    log = f"first\n{capsys.readouterr().err}last\n"
    output_parts = []
    error_parts = []
    decoder = OutputDecoder(output_parts.append, error_parts.append)
    for start in range(0, len(log), 999):
        decoder.decode_text(log[start : start + 999])
    assert b"".join(output_parts).decode() == expected_output
    assert error_parts == ["first\n", "last\n"]
