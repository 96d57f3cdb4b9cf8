import pytest
from typer.testing import CliRunner

from pipeline.cli import app


@pytest.fixture
def invoke_command(tmp_path, monkeypatch):
    """A function that runs a command in this process, in `tmp_path`, and returns its stdout.

    It saves the start-up of a subprocess. Errors propagate as exceptions.
    """
    monkeypatch.chdir(tmp_path)

    def invoke(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return invoke
