import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

import reptile
from reptile.evaluation.score import format_estimate
from reptile.reporting import charts
from tests.support.browser import MARKUP_NAME
from tests.support.commands import TINY_SETTINGS
from tests.support.images import write_drawings

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def charted_accuracies():
    """Filled by `classification_run`: the accuracy at each x value, by x-axis label."""
    return {}


@pytest.fixture(scope="module")
def classification_run(tmp_path_factory, charted_accuracies):
    root = write_drawings(tmp_path_factory.mktemp("names"), character_count=30, drawing_count=12)
    for directory in list(root.iterdir()):
        directory.rename(root / f"{MARKUP_NAME} {directory.name}")
    draw_accuracy_chart = charts.draw_accuracy_chart

    def record_and_draw(x_values, accuracies, ci95, *, x_label):
        charted_accuracies[x_label] = dict(zip(x_values, accuracies, strict=True))
        return draw_accuracy_chart(x_values, accuracies, ci95, x_label=x_label)

    settings = TINY_SETTINGS | {"evaluation.episodes": 500, "evaluation.validations": 3}
    run_directory = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(charts, "draw_accuracy_chart", record_and_draw)
        return reptile.train(root, out=run_directory, steps=30, workers=1, settings=settings)


@pytest.fixture
def classification_page(page, classification_run):
    page.goto(Path(classification_run.run, "report.html").as_uri())
    return page


@pytest.fixture
def regression_page(page, regression_run):
    page.goto(Path(regression_run["run"], "report.html").as_uri())
    return page


def get_y_axis_labels(page):
    """Return the vertical text of each chart that the browser displays."""
    labels = []
    for uri in page.locator("figure img").evaluate_all("all => all.map(img => img.currentSrc)"):
        svg = ElementTree.fromstring(base64.b64decode(uri.partition(",")[2]))
        texts = svg.iter("{http://www.w3.org/2000/svg}text")
        labels += [text.text for text in texts if "rotate(-90" in text.get("transform", "")]
    return labels


def assert_chart_fills_page(page, title):
    chart_box = page.locator("figure", has_text=title).locator("img").bounding_box()
    assert chart_box["width"] == pytest.approx(page.locator("h1").bounding_box()["width"], abs=1)
    assert 180 < chart_box["height"] < page.viewport_size["height"] / 2


def assert_images_load(page):
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")


def test_classification_report_summarizes_run(classification_page, classification_run):
    page = classification_page
    score = classification_run.held_out[0]
    expect(page.locator("h1")).to_have_text(Path(classification_run.run).name)
    expect(page.locator("#summary")).to_contain_text("never trained on")
    expect(page.locator("#summary")).to_contain_text("chance is 20%")
    expect(page.locator("#summary pre")).to_contain_text(f"--model {classification_run.run}")
    expect(page.locator(".tile").first).to_contain_text(f"{score.accuracy:.2%} ±")
    expect(page.get_by_text("Validation accuracy, 5-way 1-shot")).to_be_visible()
    assert_images_load(page)


def test_classification_report_gives_one_estimate_per_episode_shape(
    classification_page, classification_run, charted_accuracies
):
    one_shot, five_shot = classification_run.held_out
    expect(classification_page.locator("#summary b")).to_have_text(f"{one_shot.accuracy:.2%}")
    baseline = classification_page.locator("#baseline")
    expect(baseline).to_contain_text("untrained network")
    expect(baseline).to_contain_text("on the first 25 of the 5-way 1-shot episodes")
    assert baseline.inner_text().count("±") == 1
    curve = charted_accuracies["Shots (support examples per class)"]
    assert (curve[1], curve[5]) == (one_shot.accuracy, five_shot.accuracy)


def test_classification_report_labels_every_y_axis(classification_page):
    expect(classification_page.locator("figure")).to_have_count(4)
    expected = ["Accuracy", "Accuracy", "Inner-loop loss", "Milliseconds"]
    assert get_y_axis_labels(classification_page) == expected


def test_classification_report_main_chart_fills_page(classification_page):
    assert_chart_fills_page(classification_page, "5-way accuracy by shots")


def test_classification_report_sorts_confused_pairs_by_rate(classification_page):
    texts = classification_page.locator(".confused-pair").all_inner_texts()
    counts = [re.search(r"(\d+) of (\d+) examples", text).groups() for text in texts]
    rates = [int(error_count) / int(example_count) for error_count, example_count in counts]
    assert rates
    assert rates == sorted(rates, reverse=True)


def test_classification_report_shows_episode_with_error(classification_page):
    expect(classification_page.locator(".query")).to_have_count(25)
    assert classification_page.locator(".query.error").count() > 0


def test_classification_report_displays_markup_in_names_as_text(classification_page):
    assert classification_page.get_by_text(MARKUP_NAME).count() > 5


def test_regression_report_summarizes_run(regression_page, regression_run):
    page = regression_page
    [score] = regression_run["held_out"]
    expect(page.locator(".tile").first).to_contain_text(
        format_estimate(score["mse"], score["ci95"])
    )
    expect(page.locator("#conclusion")).to_have_text("Meta-learning outperforms both baselines.")
    expect(page.locator("#baselines tr")).to_have_count(3)
    expect(page.locator("#prediction-plots figure")).to_have_count(6)
    assert_images_load(page)


def test_regression_report_displays_markup_in_column_names_as_text(regression_page):
    expect(regression_page.locator("#summary")).to_contain_text("<b>site</b>")


def test_regression_report_labels_every_y_axis(regression_page):
    expect(regression_page.locator("figure")).to_have_count(10)
    training_labels = ["Mean squared error", "Inner-loop loss", "Milliseconds"]
    expected = ["Mean squared error", *["score"] * 6, *training_labels]
    assert get_y_axis_labels(regression_page) == expected


def test_regression_report_main_chart_fills_page(regression_page):
    assert_chart_fills_page(regression_page, "Error by support size")
