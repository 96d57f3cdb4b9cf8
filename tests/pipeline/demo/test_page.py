"""The demo's page, in headless Chromium against the real command."""

import json
import re
import subprocess
import zipfile
from contextlib import contextmanager

import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from reptile.data.sources.synthetic import draw_scribble
from tests.support.browser import MARKUP_NAME
from tests.support.commands import REPTILE_EXECUTABLE, wait_until
from tests.support.images import make_labeled_photo, write_drawings, write_labeled_photos

expect.set_options(timeout=60_000)
desktop_only = pytest.mark.parametrize("page", ["desktop"], indirect=True)

# Strokes, as fractions of the canvas: a Z, a triangle and an L.
SHAPES = [
    [(0.2, 0.2), (0.8, 0.2), (0.2, 0.8), (0.8, 0.8)],
    [(0.2, 0.8), (0.5, 0.2), (0.8, 0.8), (0.2, 0.8)],
    [(0.3, 0.2), (0.3, 0.8), (0.8, 0.8)],
]
COUNT_DARK_PIXELS = """canvas => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return data.filter((value) => value < 99).length / 3;
}"""
COUNT_CACHED_IMAGES = "async () => (await (await caches.open('reptile')).keys()).length"
CREATE_DATA_TRANSFER = """bytes => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
  return transfer;
}"""


@contextmanager
def start_server(port=0):
    command = [REPTILE_EXECUTABLE, "demo", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def server_url():
    with start_server() as url:
        yield url


@pytest.fixture
def demo(page, server_url):
    page.goto(server_url)
    expect(page.locator(".class")).to_have_count(2)
    return page


def draw_stroke(page, points):
    canvas = page.locator("canvas")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    start, *later_points = [
        {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in points
    ]
    if page.evaluate("navigator.maxTouchPoints"):
        session = page.context.new_cdp_session(page)
        moves = [("touchMove", [point]) for point in later_points]
        for event_type, touches in [("touchStart", [start]), *moves, ("touchEnd", [])]:
            session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touches})
    else:
        page.mouse.move(**start)
        page.mouse.down()
        for point in later_points:
            page.mouse.move(**point)
        page.mouse.up()


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def rename_class(page, index, name):
    page.locator(".name").nth(index).click()
    page.keyboard.press("ControlOrMeta+a")
    page.keyboard.type(name)
    page.keyboard.press("Enter")


def get_class_names(page):
    return page.locator(".name").evaluate_all("inputs => inputs.map(input => input.value)")


def add_shape_examples(page):
    click_button(page, "Add a class")
    for number, shape in enumerate(SHAPES, 1):
        draw_stroke(page, shape)
        click_button(page, f"Add to Class {number}")
        expect(page.locator(".example")).to_have_count(number)


def import_directory(page, directory):
    page.locator("#directory").set_input_files(directory)
    expect(page.locator(".example")).to_have_count(len(list(directory.rglob("*.*"))))


def select_query(page, path):
    page.locator("#query [type=file]").set_input_files(path)
    expect(page.locator("#query-image")).to_be_visible()


def count_dark_pixels(page):
    return page.locator("canvas").evaluate(COUNT_DARK_PIXELS)


def locate_predicted_label(page):
    return page.locator("#status bdi")


def save_download(page, button_name, directory):
    with page.expect_download(timeout=60_000) as download:
        click_button(page, button_name)
    path = directory / download.value.suggested_filename
    download.value.save_as(path)
    return path


def test_demo_classifies_drawing(demo):
    add_shape_examples(demo)
    rename_class(demo, 1, MARKUP_NAME)
    draw_stroke(demo, [(0.7 * x + 0.05, 0.8 * y) for x, y in SHAPES[1]])
    expect(locate_predicted_label(demo)).to_have_text(MARKUP_NAME)
    expect(demo.locator("#status")).to_contain_text("Model: handwriting")


def test_demo_rejects_single_dot_after_clear(demo):
    add_shape_examples(demo)
    draw_stroke(demo, SHAPES[1])
    click_button(demo, "Clear")
    draw_stroke(demo, [(0.5, 0.5)])
    expect(locate_predicted_label(demo)).to_have_text("None of these")
    assert 20 < count_dark_pixels(demo) < 60


def test_demo_undo_removes_last_stroke(demo):
    draw_stroke(demo, SHAPES[0])
    first_stroke_pixels = count_dark_pixels(demo)
    draw_stroke(demo, SHAPES[1])
    assert count_dark_pixels(demo) > first_stroke_pixels
    click_button(demo, "Undo")
    assert count_dark_pixels(demo) == first_stroke_pixels


def test_demo_double_click_removes_one_class(demo):
    click_button(demo, "Add a class")
    demo.get_by_role("button", name="Remove Class 1").dblclick()
    assert get_class_names(demo) == ["Class 2", "Class 3"]


@desktop_only
def test_demo_undo_shortcut_restores_removed_class_and_example(demo):
    add_shape_examples(demo)
    click_button(demo, "Remove Class 1")
    click_button(demo, "Remove example 1 of Class 2")
    expect(demo.locator(".example")).to_have_count(1)
    demo.keyboard.press("Control+z")
    demo.keyboard.press("Control+z")
    expect(demo.locator(".example")).to_have_count(3)


@desktop_only
def test_demo_normalizes_whitespace_in_class_name(demo):
    rename_class(demo, 0, "  a   b ")
    expect(demo.locator(".name").first).to_have_value("a b")


@desktop_only
@pytest.mark.parametrize(
    ("name", "message"), [(" ", "cannot be empty"), ("Class  1 ", "Class 1 already exists")]
)
def test_demo_rejects_invalid_class_name(demo, name, message):
    rename_class(demo, 1, name)
    expect(demo.locator("#error")).to_contain_text(message)
    expect(demo.locator(".name").last).to_have_value("Class 2")


@desktop_only
def test_demo_accumulates_selected_and_dropped_files(demo, tmp_path):
    paths = [tmp_path / name for name in ("a.png", "b.tiff", "c.jpg", "d.png")]
    for index, path in enumerate(paths):
        draw_scribble(0, 0, index).save(path)
    card = demo.locator(".class").first
    card.locator("[type=file]").set_input_files(paths[:2])
    expect(card.locator(".count")).to_have_text("2 examples")
    card.locator("[type=file]").set_input_files(paths[2])
    expect(card.locator(".count")).to_have_text("3 examples")
    transfer = demo.evaluate_handle(CREATE_DATA_TRANSFER, list(paths[3].read_bytes()))
    card.dispatch_event("drop", {"dataTransfer": transfer})
    expect(card.locator(".count")).to_have_text("4 examples")
    assert card.locator("canvas").count() == 0  # a canvas would capture touch scrolling


@desktop_only
def test_demo_names_unreadable_file_and_adds_others(demo, tmp_path):
    draw_scribble(0, 0, 0).save(tmp_path / "good.png")
    (tmp_path / "bad.png").write_text("not an image")
    card = demo.locator(".class").first
    card.locator("[type=file]").set_input_files([tmp_path / "bad.png", tmp_path / "good.png"])
    expect(card.locator(".count")).to_have_text("1 example")
    expect(demo.locator("#error")).to_contain_text(re.compile(r"Skipped 1 of 2\. bad\.png: \w"))


@desktop_only
def test_demo_shows_change_from_second_tab(demo, server_url):
    second_tab = demo.context.new_page()
    second_tab.goto(server_url)
    rename_class(second_tab, 1, "corner")
    expect(demo.locator(".name").last).to_have_value("corner")


@desktop_only
def test_demo_restores_examples_after_server_restart(page):
    with start_server() as url:
        page.goto(url)
        add_shape_examples(page)
    with start_server(port=url.rpartition(":")[2]):
        page.reload()
        expect(page.locator(".example")).to_have_count(3)
        draw_stroke(page, SHAPES[2])
        expect(locate_predicted_label(page)).to_have_text("Class 3")


@desktop_only
def test_demo_second_tab_keeps_images_that_undo_can_restore(demo, server_url):
    add_shape_examples(demo)
    click_button(demo, "Remove Class 3")
    second_tab = demo.context.new_page()
    second_tab.goto(server_url)
    expect(second_tab.locator(".example")).to_have_count(2)
    click_button(demo, "Undo")
    expect(demo.locator(".example")).to_have_count(3)
    assert demo.evaluate(COUNT_CACHED_IMAGES) == 3


@desktop_only
def test_demo_reload_of_only_tab_deletes_unused_images(demo):
    add_shape_examples(demo)
    click_button(demo, "Remove Class 3")
    demo.reload()
    expect(demo.locator(".example")).to_have_count(2)
    assert demo.evaluate(COUNT_CACHED_IMAGES) == 2


@desktop_only
def test_demo_prediction_equals_predict_command(demo, invoke_command, tmp_path):
    examples = write_drawings(tmp_path / "examples", character_count=3, drawing_count=2)
    scan = Image.new("L", (1700, 2200), 255)  # a small character on a large page
    scan.paste(draw_scribble(0, 1, 7).convert("L"), (900, 400))
    ImageOps.invert(scan).save(tmp_path / "scan.tiff")
    import_directory(demo, examples)
    select_query(demo, tmp_path / "scan.tiff")
    expect(demo.locator("canvas")).to_be_hidden()
    [expected] = json.loads(invoke_command("predict", "scan.tiff", "--support=examples", "--json"))
    expected_label = "class1" if expected["match"] else "None of these"
    expect(locate_predicted_label(demo)).to_have_text(expected_label)
    expect(demo.locator(".bar").first).to_have_text(f"class1{expected['probability']:.1%}")


@desktop_only
def test_demo_downloads_work_with_displayed_commands(demo, invoke_command, tmp_path):
    examples = write_drawings(tmp_path / "examples", character_count=3, drawing_count=1)
    (tmp_path / "unknown").mkdir()
    draw_scribble(0, 1, 7).save(tmp_path / "unknown" / "query.png")
    import_directory(demo, examples)
    save_download(demo, "Download the classifier", tmp_path)
    with zipfile.ZipFile(save_download(demo, "Download the examples", tmp_path)) as archive:
        assert archive.read("examples/class1/0.png") == (examples / "class1/0.png").read_bytes()
    commands = demo.locator("pre").all_inner_texts()
    outputs = [invoke_command(*command.split()[1:], "--json") for command in commands]
    assert [json.loads(output)[0]["label"] for output in outputs] == ["class1", "class1"]


@desktop_only
def test_demo_selects_photo_model_for_photos(demo, encoder, tmp_path):
    import_directory(demo, write_labeled_photos(tmp_path / "examples", range(3), range(1)))
    make_labeled_photo(2, 0).save(tmp_path / "query.jpg")
    select_query(demo, tmp_path / "query.jpg")
    expect(locate_predicted_label(demo)).to_have_text("class2")
    expect(demo.locator("#status")).to_contain_text("Model: photographs")


@desktop_only
def test_demo_clears_prediction_when_query_changes(demo):
    add_shape_examples(demo)
    draw_stroke(demo, SHAPES[0])
    expect(locate_predicted_label(demo)).to_have_text("Class 1")
    pending_routes = []
    demo.route("**/prediction", lambda route: pending_routes.append(route))
    draw_stroke(demo, SHAPES[1])
    expect(demo.locator("#status")).to_contain_text("Predicting")
    expect(demo.locator(".bar")).to_have_count(0)
    # Playwright dispatches route handlers only during its own calls.
    wait_until(lambda: demo.wait_for_timeout(10) or pending_routes)
    pending_routes[0].abort()


@desktop_only
def test_demo_reports_unreachable_server(demo):
    demo.route("**/images", lambda route: route.abort())
    draw_stroke(demo, SHAPES[0])
    click_button(demo, "Add to Class 1")
    expect(demo.locator("#error")).to_contain_text("Cannot connect")


def test_demo_import_pools_split_directories(demo, tmp_path):
    for index, split in enumerate(("train", "test")):
        directory = tmp_path / "dataset" / split
        write_drawings(directory, character_count=2, drawing_count=1, first_drawing=index)
    import_directory(demo, tmp_path / "dataset")
    assert get_class_names(demo) == ["class0", "class1"]


def test_demo_keeps_prediction_in_viewport_with_many_classes(demo, tmp_path):
    examples = write_drawings(tmp_path / "examples", character_count=13, drawing_count=1)
    import_directory(demo, examples)
    select_query(demo, examples / "class3" / "0.png")
    click_button(demo, "Add a class")
    expect(demo.locator(".name").last).to_be_focused()
    expect(locate_predicted_label(demo)).to_have_text("class3")
    expect(locate_predicted_label(demo)).to_be_in_viewport()


@desktop_only
def test_demo_gives_every_button_unique_accessible_name(demo, tmp_path):
    import_directory(demo, write_drawings(tmp_path / "examples", drawing_count=2))
    names = demo.locator("button").evaluate_all(
        "buttons => buttons.map(button => button.ariaLabel ?? button.innerText)"
    )
    assert len(set(names)) == len(names) > 20


def test_demo_accepts_typed_name_of_new_class(demo):
    click_button(demo, "Add a class")
    demo.keyboard.type("zebraa")
    demo.keyboard.press("Backspace")
    demo.keyboard.press("Tab")
    expect(demo.get_by_role("button", name="Add files to zebra")).to_be_focused()


@desktop_only
def test_demo_buttons_work_with_tab_and_enter(demo):
    demo.get_by_role("button", name="Remove Class 2").focus()
    demo.keyboard.press("Tab")
    demo.keyboard.press("Enter")
    assert get_class_names(demo) == ["Class 1", "Class 2", "Class 3"]


@desktop_only
def test_demo_import_keeps_named_empty_class(demo, tmp_path):
    rename_class(demo, 0, "later")
    import_directory(demo, write_drawings(tmp_path / "examples", character_count=2))
    assert get_class_names(demo) == ["later", "class0", "class1"]


@desktop_only
def test_demo_examples_download_keeps_unportable_names(demo, invoke_command, tmp_path):
    examples = write_drawings(tmp_path / "examples", character_count=2, drawing_count=1)
    import_directory(demo, examples)
    rename_class(demo, 0, "<")
    rename_class(demo, 1, "?")
    archive_path = save_download(demo, "Download the examples", tmp_path)
    rows = json.loads(invoke_command("predict", examples, "--support", archive_path, "--json"))
    assert [row["label"] for row in rows] == ["<", "?"]
