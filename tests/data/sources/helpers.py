"""Inputs and assertions that the tests of several sources share."""

import os

from reptile.data.sources.base import ManifestColumns
from reptile.data.sources.registry import create_source_directory, open_source
from reptile.data.sources.synthetic import draw_scribble


def write_images(root, paths):
    """Write a different drawing at each relative path."""
    for index, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        draw_scribble(0, index % 24, index).save(root / path)
    return root


def list_source(source, **columns):
    with create_source_directory() as directory:
        return open_source(source, directory, ManifestColumns(**columns))


def list_labeled_files(source, **columns):
    """Return the sorted (file name, label) of each example."""
    examples = list_source(source, **columns).examples
    return sorted((os.path.basename(example.input.name), example.label) for example in examples)


def list_class_names(source):
    return sorted({example.label for example in list_source(source).examples})
