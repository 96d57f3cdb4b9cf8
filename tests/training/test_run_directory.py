import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import s3fs
from botocore.exceptions import EndpointConnectionError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reptile
from reptile import UserError
from reptile.reporting.history import MetricsRecord, TrainingHistory
from reptile.system.files import resolve_path
from reptile.training.checkpoint import Checkpoint
from reptile.training.plan import make_plan
from reptile.training.run_directory import RunDirectory, find_run_directory

V1_DIRECTORY = Path(__file__).parents[1] / "formats" / "v1"
V1_STORE = V1_DIRECTORY / "store.h5"


@pytest.fixture
def v1_run_directory(tmp_path, monkeypatch):
    """An unfinished run of the first release, under the default name that it gave."""
    monkeypatch.chdir(tmp_path)
    name = f"{reptile.Store.open(V1_STORE).source}-quick-0a1b2c"
    return shutil.copytree(V1_DIRECTORY / "unfinished", Path("runs", name))


@pytest.fixture(scope="module")
def plan():
    return make_plan(V1_STORE, V1_DIRECTORY / "unfinished" / "recipe.toml")


@pytest.fixture(scope="module")
def checkpoint():
    [path] = V1_DIRECTORY.glob("unfinished/checkpoints/*")
    return Checkpoint.load(path)


def set_step(checkpoint, step):
    return replace(checkpoint, model=replace(checkpoint.model, step=step))


def test_find_run_directory_recognizes_run_of_earlier_release(v1_run_directory, plan):
    assert find_run_directory(plan, None) == v1_run_directory


def test_find_run_directory_skips_run_with_other_seed(v1_run_directory, plan):
    other_plan = replace(plan, recipe=plan.recipe.with_overrides({"seed": 5}))
    assert find_run_directory(other_plan, None) == Path("runs", other_plan.default_run_name)


@pytest.mark.ray
def test_train_resumes_run_of_first_release(v1_run_directory, plan, capsys):
    result = reptile.train(V1_STORE, v1_run_directory / "recipe.toml", workers=1)
    assert f"Resuming {v1_run_directory} from step 4" in capsys.readouterr().err
    assert result.steps == plan.recipe.meta.steps


def test_train_rejects_directory_with_user_files(store, tmp_path):
    user_recipe = 'extends = "quick"  # mine'
    (tmp_path / "recipe.toml").write_text(user_recipe)
    with pytest.raises(UserError, match="is not a run"):
        reptile.train(store, tmp_path / "recipe.toml", out=tmp_path.as_uri())
    assert (tmp_path / "recipe.toml").read_text() == user_recipe


def test_save_checkpoint_retains_two_newest(plan, checkpoint, tmp_path):
    with RunDirectory.open(tmp_path, plan) as run:
        for step in (1, 2, 3):
            run.save_checkpoint(set_step(checkpoint, step))
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == ["step-000000002.h5", "step-000000003.h5"]


def test_save_checkpoint_appends_events_for_live_tensorboard(plan, checkpoint, tmp_path):
    records = tuple(
        MetricsRecord(step=step, timestamp=step, seconds=step, loss=1, step_ms=1, worker_count=1)
        for step in range(1, 8)
    )
    accumulator = EventAccumulator(str(tmp_path))
    with RunDirectory.open(tmp_path, plan) as run:
        for count in (3, 7):
            run.save_checkpoint(replace(checkpoint, history=TrainingHistory(records[:count])))
            assert len(accumulator.Reload().Scalars("train/inner_loss")) == count


def test_load_latest_checkpoint_rejects_all_corrupt(v1_run_directory, plan):
    [path] = v1_run_directory.glob("checkpoints/*")
    path.write_bytes(path.read_bytes()[:100])
    with (
        RunDirectory.open(v1_run_directory, plan) as run,
        pytest.raises(UserError, match="Every checkpoint"),
    ):
        run.load_latest_checkpoint()


def test_load_latest_checkpoint_keeps_unreachable_checkpoint(
    plan, checkpoint, bucket, monkeypatch, capsys
):
    fetch_range = s3fs.S3File._fetch_range

    def fail_for_newest_checkpoint(file, *byte_range):
        if file.path.endswith("5.h5"):
            raise OSError(EndpointConnectionError(endpoint_url=bucket))
        return fetch_range(file, *byte_range)

    with RunDirectory.open(resolve_path(f"{bucket}/run"), plan) as run:
        run.save_checkpoint(checkpoint)
        run.save_checkpoint(set_step(checkpoint, 5))
        with monkeypatch.context() as network:
            network.setattr(s3fs.S3File, "_fetch_range", fail_for_newest_checkpoint)
            with pytest.raises(UserError, match="Cannot reach"):
                run.load_latest_checkpoint()
        run.save_checkpoint(checkpoint)
        assert "corrupt" not in capsys.readouterr().err
        assert run.load_latest_checkpoint().model.step == 5
