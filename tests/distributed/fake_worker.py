"""A worker with no TensorFlow, for testing the pool. Ray's processes import this module."""

import os
import time

from tests.support.commands import wait_until


class FakeWorker:
    def describe_process(self, _, items):
        return [(os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"))] * len(items)

    def scale_vector(self, vector, items):
        return list(items), sum(items) * vector

    def list_scaled_vectors(self, vector, items):
        return [item * vector for item in items]

    def hang_in_process(self, slow_pid, items):
        if os.getpid() == slow_pid:
            time.sleep(60)
        return list(items)

    def raise_error(self, error, items):
        raise error


def merge_scaled_vectors(*results):
    """Merge results of `scale_vector`: concatenate the items, and add the vectors."""
    items = [item for result_items, _ in results for item in result_items]
    return items, sum(vector for _, vector in results)


def describe_workers(pool, worker_count):
    """Wait for `worker_count` workers, and return each one's (pid, CUDA_VISIBLE_DEVICES)."""

    def describe_if_complete():
        descriptions = set(pool.map_items(FakeWorker.describe_process, None, range(worker_count)))
        return len(descriptions) == worker_count == pool.worker_count and sorted(descriptions)

    return wait_until(describe_if_complete)


def list_visible_gpus(pool, worker_count):
    return sorted(gpu_ids for _, gpu_ids in describe_workers(pool, worker_count))
