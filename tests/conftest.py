"""Fixtures for all tests. Plain helper functions are in `tests.support`."""

import os

import pytest
from hypothesis import settings

import reptile
from tests.support.browser import CHROMIUM_EXECUTABLE, VIEWPORTS, open_checked_page
from tests.support.bucket import start_mock_bucket
from tests.support.commands import REFERENCE_STEPS, TINY_SETTINGS, run_reptile_json, to_set_options
from tests.support.datasets import VISIT_COLUMNS, make_visit_table, write_table
from tests.support.images import write_drawings

MARKERS_BY_FIXTURE = {
    "reference_run": "ray",
    "regression_run": "ray",
    "cluster": "ray",
    "browser": "browser",
    "encoder": "slow",
}

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        for fixture, marker in MARKERS_BY_FIXTURE.items():
            if fixture in item.fixturenames:
                item.add_marker(marker)


def pytest_configure():
    # Tests run in parallel, where BLAS threads that spin while idle slow the other process.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REPTILE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def drawing_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("drawings")
    return write_drawings(root, alphabet_count=4, character_count=10, drawing_count=12)


@pytest.fixture(scope="session")
def store(drawing_directory, tmp_path_factory):
    return reptile.build(drawing_directory, tmp_path_factory.mktemp("store") / "store.h5")


@pytest.fixture(scope="session")
def train_arguments(store):
    """The arguments of one small run, which many tests repeat under other conditions."""
    return [store.path, f"--steps={REFERENCE_STEPS}", *to_set_options(TINY_SETTINGS)]


@pytest.fixture(scope="session")
def reference_run(train_arguments, tmp_path_factory):
    """The JSON result of `train_arguments` on one worker, with no injected faults."""
    run_directory = tmp_path_factory.mktemp("reference")
    return run_reptile_json("train", *train_arguments, "--workers=1", "--out", run_directory)


@pytest.fixture(scope="session")
def regression_train_arguments(tmp_path_factory):
    table = write_table(tmp_path_factory.mktemp("table") / "visits.csv", make_visit_table())
    overrides = {"evaluation.episodes": 300, "evaluation.validations": 2, "meta.batch_size": 4}
    column_options = [f"--{role}={column}" for role, column in VISIT_COLUMNS.items()]
    return [table, *column_options, "--ignore=day", "--steps=120", *to_set_options(overrides)]


@pytest.fixture(scope="session")
def regression_run(regression_train_arguments, tmp_path_factory):
    """The JSON result of `regression_train_arguments`."""
    run_directory = tmp_path_factory.mktemp("visits")
    return run_reptile_json("train", *regression_train_arguments, "--out", run_directory)


@pytest.fixture
def build_store(tmp_path):
    """A function that builds `out.h5` from a source, by default without the encoder."""

    def build(source, **options):
        options.setdefault("encoder", False)
        return reptile.build(source, tmp_path / "out.h5", force=True, **options)

    return build


@pytest.fixture
def bucket():
    """The URL of an empty bucket on a mock S3 server."""
    with start_mock_bucket() as url:
        yield url


@pytest.fixture(scope="session")
def encoder():
    """Skip unless the encoder is cached: tests never download. `.ci/run` fetches it first."""
    from huggingface_hub import try_to_load_from_cache

    from reptile.data.encoder.weights import REPOSITORY, WEIGHTS_FILE

    if not (os.environ.get("REPTILE_ENCODER") or try_to_load_from_cache(REPOSITORY, WEIGHTS_FILE)):
        pytest.skip("requires the encoder; `reptile inspect photographs` downloads it")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not CHROMIUM_EXECUTABLE:
        pytest.skip("requires Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM_EXECUTABLE, args=["--disable-quic"]
        )


@pytest.fixture(params=VIEWPORTS)
def page(browser, request, tmp_path):
    """A browser page at each viewport size; see `open_checked_page` for what it asserts."""
    with open_checked_page(browser, request.param, tmp_path) as page:
        yield page
