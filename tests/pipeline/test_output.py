import json

import pytest

from pipeline.output import exit_on_error, format_outline, print_csv, print_json_array
from reptile import RunError, UserError


def test_print_json_array_closes_document_after_error(capsys):
    def generate_records():
        yield {"index": 0}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        print_json_array(generate_records())
    assert json.loads(capsys.readouterr().out) == [{"index": 0}]


def test_print_csv_quotes_formulas_but_not_negative_numbers(capsys):
    print_csv(["text", "number"], [[" =1+1", -2.5], ["a\nb", 0]])
    assert capsys.readouterr().out == "text,number\n' =1+1,-2.5\na\\nb,0\n"


def test_format_outline_writes_innermost_mapping_on_one_line():
    summary = {"step": 3, "recipe": {"task": {"ways": 5, "shots": None, "queries": 2}}}
    assert list(format_outline(summary)) == ["step: 3", "recipe:", "  task: ways 5, queries 2"]


@pytest.mark.parametrize(
    ("error_type", "expected_status"), [(UserError, 2), (OSError, 2), (RunError, 1)]
)
def test_exit_on_error_prints_escaped_message_with_status(capsys, error_type, expected_status):
    with pytest.raises(SystemExit) as exit_info, exit_on_error():
        raise error_type("bad \x1b[2J name\nhint")
    assert exit_info.value.code == expected_status
    assert capsys.readouterr().err == "Error: bad \\x1b[2J name\nhint\n"
