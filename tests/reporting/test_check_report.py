import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP_NAME
from tests.support.commands import run_reptile_json
from tests.support.images import write_drawings


@pytest.fixture(scope="module")
def check_output(tmp_path_factory):
    """The report's URL and the JSON result, for a dataset with one duplicate."""
    directory = tmp_path_factory.mktemp("check")
    root = write_drawings(directory / "examples", character_count=3, drawing_count=4)
    shutil.copy(root / "class0" / "0.png", root / "class0" / "copy.png")
    (root / "class0").rename(root / MARKUP_NAME)
    report_path = directory / "check.html"
    result = run_reptile_json("check", root, "--no-adapt", "--report", report_path)
    return report_path.as_uri(), result


def test_check_report_matches_json_result(page, check_output):
    url, result = check_output
    page.goto(url)
    expect(page.locator("#accuracy")).to_have_text(f"{result['accuracy']:.1%}")
    expect(page.locator(".data-issue")).to_have_count(len(result["suspects"]))
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_check_report_displays_markup_in_paths_as_text(page, check_output):
    page.goto(check_output[0])
    last_issue = page.locator(".data-issue").last
    expect(last_issue).to_contain_text(f"{MARKUP_NAME}/copy.png is a duplicate of")
    expect(last_issue.locator("img")).to_have_count(2)
