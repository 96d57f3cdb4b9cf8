"""A submitted stage: `python -m pipeline.stage_job MODE COMMAND ARGUMENT...` on the head node."""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from pipeline.cli import main
from pipeline.job_output import ENCODED_MODE, UPLOAD_DIRECTORY, open_encoded_output

if __name__ == "__main__":
    if sys.argv.pop(1) == ENCODED_MODE:
        sys.stdout = open_encoded_output()
    # Ray may delete and unpack the job's working directory again while the job runs.
    with tempfile.TemporaryDirectory(prefix="reptile-job-") as directory:
        if Path(UPLOAD_DIRECTORY).is_dir():
            shutil.copytree(UPLOAD_DIRECTORY, directory, dirs_exist_ok=True)
        with chdir(directory):
            main()
