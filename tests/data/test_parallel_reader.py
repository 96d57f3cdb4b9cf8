import os

import pytest

from reptile import UserError
from reptile.data import parallel_reader
from reptile.data.parallel_reader import LazyInput, read_inputs, read_inputs_or_errors


def make_inputs(contents):
    return [LazyInput(f"input {index}", content) for index, content in enumerate(contents)]


def test_lazy_input_calls_content_on_load():
    assert LazyInput("seven", lambda: "7").load(int) == 7


def test_read_inputs_stops_at_first_invalid_input():
    results = read_inputs(make_inputs(["0", "x", "y"]), int)
    assert next(results) == 0
    with pytest.raises(UserError, match="Cannot use input 1: invalid literal"):
        next(results)


def test_read_inputs_or_errors_continues_after_invalid_input():
    first, error, last = read_inputs_or_errors(make_inputs(["0", "x", "2"]), int)
    assert (first, last) == (0, 2)
    assert isinstance(error, UserError)


@pytest.mark.slow
def test_read_inputs_preserves_order_in_process_pool(monkeypatch):
    monkeypatch.setattr(parallel_reader, "get_cpu_count", lambda: 2)
    monkeypatch.setattr(parallel_reader, "_is_pool_faster", lambda *_: True)
    monkeypatch.setattr(parallel_reader, "_SECONDS_PER_BATCH", 0)
    results = read_inputs(make_inputs(map(str, range(30))), lambda text: (int(text), os.getpid()))
    numbers, process_ids = zip(*results, strict=True)
    assert numbers == tuple(range(30))
    assert process_ids[-1] != os.getpid()
