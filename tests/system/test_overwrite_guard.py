import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import reptile
from reptile import Classifier, EpisodeLoader, Model, UserError
from reptile.reporting.inspection import write_contact_sheet
from reptile.system.files import resolve_path
from reptile.system.overwrite_guard import reserve_output_path
from tests.support.commands import run_reptile
from tests.support.images import write_drawings

OUTPUT_NAMES = ["store.h5", "model.h5", "episodes.h5", "sheet.png", "classifier.h5", "export.keras"]


@pytest.fixture(scope="module")
def writers(store, drawing_directory):
    classifier = Classifier(adapt=False).fit_folder(drawing_directory / "alphabet0")
    return {
        "store.h5": lambda path: reptile.build(drawing_directory / "alphabet0", path, force=True),
        "model.h5": Model.load().save,
        "episodes.h5": EpisodeLoader.from_store(store, queries=1).take(2).save,
        "sheet.png": lambda path: write_contact_sheet(store.path, path, force=True),
        "classifier.h5": classifier.save,
        "export.keras": lambda path: classifier.export(path, force=True),
    }


@pytest.fixture(scope="module")
def output_directory(writers, tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    (directory / "thesis.txt").write_text("three years")
    for name, write_output in writers.items():
        write_output(directory / name)
    return directory


@pytest.fixture(params=["local", "bucket"])
def directory(request, tmp_path):
    return tmp_path if request.param == "local" else resolve_path(request.getfixturevalue("bucket"))


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_writer_replaces_file_of_its_own_kind(writers, output_directory, name):
    old_inode = (output_directory / name).stat().st_ino
    writers[name](output_directory / name)
    assert (output_directory / name).stat().st_ino != old_inode


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_writer_rejects_file_of_another_kind(writers, output_directory, name, tmp_path):
    for other_name in {*OUTPUT_NAMES, "thesis.txt"} - {name}:
        path = shutil.copy(output_directory / other_name, tmp_path / name)
        with pytest.raises(UserError, match="another output path"):
            writers[name](path)
        assert path.read_bytes() == (output_directory / other_name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("input_name", ["m.h5", "support.zip"])
def test_export_rejects_own_input_as_output(tmp_path, input_name):
    shutil.make_archive(tmp_path / "support", "zip", write_drawings(tmp_path / "set"))
    Model.load().save(tmp_path / "m.h5")
    original_content = (tmp_path / input_name).read_bytes()
    arguments = ("--model=m.h5", "--support=support.zip", "-o", input_name, "--force")
    run_reptile("export", *arguments, cwd=tmp_path, expected_status=2)
    assert (tmp_path / input_name).read_bytes() == original_content


def test_reserve_output_path_rejects_concurrent_writer(directory):
    path = directory / "model.h5"
    with reserve_output_path(path, "model", overwrite=False), ThreadPoolExecutor() as executor:
        error = executor.submit(Model.load().save, path).exception()
    assert "Another process is writing" in str(error)


def test_reserve_output_path_admits_nested_save_and_leaves_no_lock(directory):
    path = directory / "model.h5"
    with reserve_output_path(path, "model", overwrite=False):
        Model.load().save(path)
    assert [child.name for child in directory.iterdir()] == ["model.h5"]
