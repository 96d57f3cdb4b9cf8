"""Measure the time and memory of the product's commands and API. Run it on an idle machine."""

import os
import tempfile
from pathlib import Path

from benchmarks import inference, memory, training
from benchmarks.harness import BenchmarkContext, create_parser, parse_path, print_results_header

SECTIONS = {
    "step": training.measure_default_step,
    "startup": inference.measure_predict_startup,
    "default": training.measure_default_run,
    "flash": training.measure_flash_run,
    "peer": training.compare_step_with_pytorch,
    "short": training.measure_short_run,
    "scaling": training.measure_worker_scaling,
    "untuned": training.compare_other_workloads_with_keras,
    "evaluation": inference.measure_evaluation,
    "prediction": inference.measure_prediction,
    "fitting": inference.measure_classifier_commands,
    "loader": inference.measure_episode_loader,
    "files": inference.measure_file_commands,
    "memory": memory.measure_training_memory,
    "queries": memory.measure_prediction_memory,
}


def main() -> None:
    """Run the selected sections and print one table."""
    parser = create_parser("benchmarks", __doc__, SECTIONS)
    parser.add_argument("omniglot", type=parse_path, help="directory with Omniglot's two zip files")
    parser.add_argument("--rounds", type=int, default=3, help="repetitions of each measurement")
    parser.add_argument("--peer-python", type=parse_path, help="an interpreter with PyTorch")
    parser.add_argument(
        "--baseline",
        type=parse_path,
        metavar="CHECKOUT",
        help="another checkout to time in the step, startup, default and flash sections; "
        "it runs in its own .venv if it has one, otherwise in this interpreter",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {arguments.rounds}")
    # Otherwise Python would import the installed package, and compare it with itself.
    if arguments.baseline and not (arguments.baseline / "pipeline/__main__.py").exists():
        parser.error(f"--baseline {arguments.baseline} has no pipeline/__main__.py")

    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["REPTILE_CACHE"] = temporary_directory
        context = BenchmarkContext(
            temporary_directory=Path(temporary_directory),
            omniglot_directory=arguments.omniglot,
            round_count=arguments.rounds,
            peer_python=arguments.peer_python,
            baseline_root=arguments.baseline,
        )
        print_results_header()
        for name in arguments.only:
            SECTIONS[name](context)


if __name__ == "__main__":
    main()
