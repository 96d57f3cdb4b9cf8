"""No example or target of the test split is read before the final model is saved."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from reptile.modeling.builtin_models import MODEL_FILE
from reptile.training.run_directory import RunDirectory
from tests.support.commands import TINY_SETTINGS
from tests.support.datasets import VISIT_COLUMNS, make_visit_table

pytestmark = pytest.mark.slow

TABLE_SETTINGS = {"network.widths": [8], "meta.batch_size": 2, "evaluation.episodes": 20}


class RecordingArray:
    """Records the split of each row that is read. It is no ndarray, so no read can bypass it."""

    def __init__(self, array, row_splits, events):
        self.shape = array.shape
        self.dtype = array.dtype
        self._array = array
        self._row_splits = row_splits
        self._events = events

    def __len__(self):
        return len(self._array)

    def __getitem__(self, rows):
        if isinstance(rows, int):  # batch sizing may ask for a row's size, but gets no values
            return SimpleNamespace(nbytes=self._array[rows].nbytes)
        self._events.extend(np.unique(self._row_splits[rows]).tolist())
        return self._array[rows]

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self[:], dtype)

    def take(self, rows, axis):
        assert axis == 0
        return self[rows]


def record_reads(store, events):
    row_splits = store.splits.repeat(np.diff(store.offsets))
    arrays = {
        name: RecordingArray(getattr(store, name), row_splits, events)
        for name in ("inputs", "pixels", "targets")
        if getattr(store, name) is not None
    }
    recording_store = replace(store, **arrays)
    vars(recording_store)["data_sha256"] = store.data_sha256  # the identity hash covers all splits
    return recording_store


@pytest.fixture(params=["classification", "regression"])
def train_and_record(request, train_locally, store, build_store, tmp_path, monkeypatch):
    """A function that trains, and returns the result and the splits read and files written."""
    settings = TINY_SETTINGS
    if request.param == "regression":
        store = build_store(make_visit_table(), **VISIT_COLUMNS)
        settings = TABLE_SETTINGS
    events = []
    write_file = RunDirectory.write_file

    def record_write(run, name, content):
        write_file(run, name, content)
        events.append(name)

    monkeypatch.setattr(RunDirectory, "write_file", record_write)

    def train(*, test):
        evaluation = {"validations": 2, "patience": 5, "test": test}
        result = train_locally(
            record_reads(store, events),
            out=tmp_path / "run",
            steps=4,
            settings=settings | {"evaluation": evaluation},
        )
        return result, events

    return train


def test_train_reads_test_split_only_after_saving_final_model(train_and_record):
    result, events = train_and_record(test=True)
    first_test_read = events.index("test")
    assert {"train", "validation", MODEL_FILE} <= set(events[:first_test_read])
    assert MODEL_FILE not in events[first_test_read:]
    assert {score.split for score in result.held_out} == {"test"}


def test_train_never_reads_test_split_when_disabled(train_and_record):
    result, events = train_and_record(test=False)
    assert {"train", "validation"} <= set(events)
    assert "test" not in events
    assert {score.split for score in (*result.held_out, result.validation)} == {"validation"}
