from contextlib import closing

import pytest

from reptile.distributed.file_channel import IS_FILE_CHANNEL_SUPPORTED, FileChannel

pytestmark = pytest.mark.skipif(not IS_FILE_CHANNEL_SUPPORTED, reason="requires /proc")


def test_file_channel_reads_latest_message_after_longer_one():
    with (
        closing(FileChannel.create()) as driver_end,
        closing(FileChannel.open(driver_end.path)) as worker_end,
    ):
        for request in ("long" * 10_000, "short"):
            driver_end.write_message(request)
            worker_end.write_message(len(worker_end.read_message()))
            assert driver_end.read_message() == len(request)
