from contextlib import contextmanager

import pytest


@contextmanager
def start_local_executor(recipe, store, custom_modules, address):
    from reptile.backend.worker import Worker

    yield LocalWorkerExecutor(Worker(recipe, store, custom_modules), recipe.meta.batch_size)


class LocalWorkerExecutor:
    """Offers the interface of RayExecutor over one Worker in this process."""

    worker_count = 1

    def __init__(self, worker, task_count):
        self.predictor = worker
        self.initial_parameters = worker.create_initial_parameters()
        self.orthogonalize_kernels = worker.orthogonalize_kernels
        self._worker = worker
        self._task_indices = range(task_count)

    def compute_deltas(self, state):
        return self._worker.compute_deltas(state.step, state.parameters, self._task_indices)


@pytest.fixture(scope="session")
def train_locally():
    """`reptile.train` with its worker in this process, where tests can observe its reads."""
    import reptile

    def train(*arguments, **options):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr("reptile.distributed.executor.start_executor", start_local_executor)
            return reptile.train(*arguments, **options)

    return train
