"""Time what the host adds to a GPU's meta-step: sampling, Ray calls, copies and the meta-update.

python -m benchmarks.host_overhead

It runs `quick` on one real Ray worker. The two device programs are replaced by a timed wait.
"""

import json
import statistics
import time
from unittest import mock

from reptile.algorithm.meta_optimizer import MetaState
from reptile.algorithm.meta_step import run_meta_step
from reptile.distributed import executor as ray_executor
from reptile.system.process import enable_process_tuning
from reptile.training.plan import make_plan

DEVICE_MS = 5
WARMUP_STEPS = 20
MEASURED_STEPS = 200


def wait_for_deltas(inner_loop, parameters, optimizer_step, batches):
    from reptile.backend.runtime import tf

    tf.nest.map_structure(tf.constant, batches)  # the upload
    time.sleep(DEVICE_MS / 1000)
    return parameters._replace(statistics=0 * parameters.statistics), 0.0


def create_simulated_worker(*arguments):
    """Create the worker of a GPU, whose compiled programs wait instead of computing."""
    enable_process_tuning()
    from reptile.backend import orthogonalization, vectorized_inner_loop
    from reptile.backend.runtime import tf

    vectorized_inner_loop.is_gpu_visible = lambda: True
    vectorized_inner_loop.VectorizedInnerLoop._compute_delta = wait_for_deltas
    orthogonalization.DeviceOrthogonalizer._orthogonalize_vector = lambda _, direction, __: (
        tf.constant(direction)
    )
    with mock.patch.object(tf, "function", lambda function, **_: function):
        return ray_executor._create_worker(*arguments)  # patched only on the driver


def main() -> None:
    enable_process_tuning()
    plan = make_plan("scribbles", "quick", {"cluster.workers": 1})
    durations = []
    with (
        mock.patch.object(ray_executor, "_create_worker", create_simulated_worker),
        ray_executor.start_executor(plan.recipe, plan.store, (), None) as executor,
    ):
        executor._uses_gpu = True
        state = MetaState.create(executor.initial_parameters, plan.recipe.meta)
        for _ in range(WARMUP_STEPS + MEASURED_STEPS):
            start_time = time.perf_counter()
            state, _ = run_meta_step(state, executor, plan.recipe.meta)
            durations.append(time.perf_counter() - start_time)
    step_ms = 1000 * statistics.median(durations[WARMUP_STEPS:])
    print(json.dumps({"device_ms": DEVICE_MS, "host_ms": round(step_ms - DEVICE_MS, 1)}))


if __name__ == "__main__":
    main()
