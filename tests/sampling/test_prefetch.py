from hypothesis import given
from hypothesis import strategies as st

from reptile.sampling.prefetch import PrefetchingTaskSampler
from tests.support.commands import wait_until


class RecordingSampler:
    def __init__(self):
        self.requests = []

    def sample_task(self, step, task_index):
        self.requests.append((step, task_index))
        return step, task_index


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2))))
def test_prefetching_sampler_returns_requested_task_in_any_order(requests):
    sampler = PrefetchingTaskSampler(RecordingSampler())
    assert [sampler.sample_task(*request) for request in requests] == requests


def test_prefetching_sampler_samples_next_step_once_before_request():
    recorder = RecordingSampler()
    sampler = PrefetchingTaskSampler(recorder)
    sampler.sample_task(4, 1)
    wait_until(lambda: (5, 1) in recorder.requests)
    sampler.sample_task(5, 1)
    assert recorder.requests.count((5, 1)) == 1
