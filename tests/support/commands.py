"""Running the `reptile` executable in a subprocess."""

import json
import subprocess
import sys
import time
from pathlib import Path

REPTILE_EXECUTABLE = str(Path(sys.executable).with_name("reptile"))
REFERENCE_STEPS = 150
TINY_SETTINGS = {
    "network.widths": [8, 16],
    "task.ways": 4,
    "evaluation.episodes": 20,
    "evaluation.views": 1,
    "evaluation.validations": 1,
    "meta.batch_size": 3,
    "cluster.threads": 1,
}


def to_set_options(settings):
    return [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]


def run_reptile(*arguments, expected_status=0, **subprocess_options):
    """Run a command, and assert its exit status and that it printed no traceback."""
    process = subprocess.run(
        [REPTILE_EXECUTABLE, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        **subprocess_options,
    )
    assert process.returncode == expected_status, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process


def run_reptile_json(*arguments, **options):
    return json.loads(run_reptile(*arguments, "--json", **options).stdout)


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.02)
    return result
