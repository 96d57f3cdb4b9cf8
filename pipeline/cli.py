"""The `reptile` program: its commands and process set-up."""

import io
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import reptile
from pipeline.commands import dataset, inference, training
from pipeline.output import exit_on_error
from reptile.system.process import enable_process_tuning, treat_sigterm_as_interrupt

app = typer.Typer(
    description="Few-shot image classification and tabular regression with Reptile.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:  # noqa: FBT001 (Typer passes it by position)
    if is_requested:
        print(f"reptile {reptile.__version__}")
        raise typer.Exit


@app.callback()
def _accept_global_options(
    *,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            description="Show the version and exit.",
        ),
    ] = False,
) -> None:
    pass


def _add_command(name: str, function: Callable[..., None], example_arguments: str) -> None:
    epilog = f"Example: reptile {name} {example_arguments}"
    # An explicit summary is wrapped to the terminal's width; an implicit one is truncated.
    app.command(name, summary=function.__doc__, epilog=epilog)(function)


_add_command("predict", inference.predict_queries, "unknown/ --support examples/")
_add_command("fit", inference.fit_classifier, "examples/ -o classifier.h5")
_add_command("check", inference.check_dataset, "examples/ --report check.html")
_add_command("export", inference.export_classifier, "--support examples/ -o mine.keras")
_add_command("build", dataset.build_store, "my-images -o my-images.h5")
_add_command("train", training.train_model, "omniglot --out runs/omniglot")
_add_command("evaluate", training.evaluate_model, "runs/omniglot omniglot --ways 20 --shots 5")
_add_command("inspect", dataset.inspect_file, "my-images.h5 --sheet my-images.png")
_add_command("submit", training.submit_job, "--address http://127.0.0.1:8265 -- train omniglot")
_add_command("fetch", training.fetch_results, "--address http://127.0.0.1:8265 runs/omniglot")
_add_command("demo", inference.run_demo, "--port 8000")


def _treat_sighup_as_interrupt() -> None:
    """Unwind the stack when the terminal closes, so that temporary files are deleted."""

    def raise_interrupt(*_: object) -> None:
        # The shell and the kernel may each send one, and the second must not abort the cleanup.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        raise KeyboardInterrupt

    # Windows has no SIGHUP, and under nohup it must stay ignored.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, raise_interrupt)


def main() -> None:
    """Run the command in `sys.argv`."""
    enable_process_tuning()
    # As on standard error, characters that the encoding lacks are escaped instead of raising.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _treat_sighup_as_interrupt()
    with exit_on_error(), treat_sigterm_as_interrupt():
        app(prog_name="reptile")
