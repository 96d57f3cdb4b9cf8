"""The manual's Python examples run as written, and its links resolve."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import reptile
from tests.support.commands import run_reptile
from tests.support.images import write_drawings

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCUMENTS = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]


def find_python_examples(document):
    return re.findall(r"```python\n(.*?)```", document.read_text(), re.DOTALL)


@pytest.mark.ray
@pytest.mark.parametrize(
    "document", list(filter(find_python_examples, DOCUMENTS)), ids=lambda path: path.name
)
def test_docs_python_examples_run(document, tmp_path):
    write_drawings(tmp_path / "examples")
    write_drawings(tmp_path / "my-images", character_count=24, drawing_count=8)
    write_drawings(tmp_path / "queries", character_count=1, first_drawing=5)
    (tmp_path / "queries" / "class0").rename(tmp_path / "unknown")
    if "reptile export" in document.read_text():
        for name in ("classifier.keras", "classifier", "classifier.tflite"):
            run_reptile("export", "--support", "examples", "--no-adapt", "-o", name, cwd=tmp_path)
    (tmp_path / "script.py").write_text("\n".join(find_python_examples(document)))
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("document", DOCUMENTS, ids=lambda path: path.name)
def test_docs_relative_links_resolve(document):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", document.read_text())
    assert [target for target in targets if not (document.parent / target).exists()] == []


def test_docs_reference_lists_every_public_name():
    reference = (REPOSITORY_ROOT / "docs" / "python.md").read_text()
    assert [name for name in dir(reptile) if not re.search(rf"[`.]{name}\b", reference)] == []


def test_public_signatures_are_inspectable():
    # scikit-learn calls `inspect.signature`, which fails on a type imported under TYPE_CHECKING.
    public_objects = [getattr(reptile, name) for name in dir(reptile)]
    functions = list(filter(inspect.isfunction, public_objects))
    for public_object in public_objects:
        functions += [method for _, method in inspect.getmembers(public_object, inspect.isfunction)]
    assert len([inspect.signature(function) for function in functions]) > 50
