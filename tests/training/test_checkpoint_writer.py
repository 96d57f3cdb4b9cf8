import threading
from types import SimpleNamespace

import pytest

from reptile import UserError
from reptile.training.checkpoint_writer import CheckpointWriter
from tests.support.commands import wait_until


def make_checkpoint(step):
    return SimpleNamespace(model=SimpleNamespace(step=step))


def test_checkpoint_writer_skips_steps_during_slow_save_and_saves_last():
    saved_steps = []
    may_finish = threading.Event()

    def save_slowly(checkpoint):
        assert may_finish.wait(20)
        saved_steps.append(checkpoint.model.step)

    writer = CheckpointWriter(SimpleNamespace(save_checkpoint=save_slowly), interval_seconds=0)
    for step in (1, 2, 3):
        writer.save_if_due(make_checkpoint(step))
    may_finish.set()
    writer.close(make_checkpoint(3))
    assert saved_steps == [1, 3]


def test_checkpoint_writer_raises_background_error_at_later_step():
    def fail_to_save(checkpoint):
        raise UserError("The disk is full.")

    writer = CheckpointWriter(SimpleNamespace(save_checkpoint=fail_to_save), interval_seconds=0)
    with pytest.raises(UserError, match="disk is full"):
        wait_until(lambda: writer.save_if_due(make_checkpoint(1)), timeout_seconds=20)
