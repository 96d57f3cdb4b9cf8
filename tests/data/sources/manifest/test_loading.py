import csv
import json
import os
import shutil

import duckdb
import numpy as np
import openpyxl
import pytest

import reptile
from reptile import Classifier, UserError
from tests.data.sources.helpers import list_labeled_files, list_source, write_images
from tests.support.images import write_drawings
from tests.support.shared_data import SHARED_DATA, requires_shared_data

LABELS = ["007", "7", "#", "a b", "NA", "猫"]
ROWS = [(f"{index:04}.png", LABELS[index % 6]) for index in range(18)]


def format_rows(row_format, header=""):
    """Format each of ROWS, with the fields 0: file name, 1: label and 2: row index."""
    return header + "".join(row_format.format(*row, index) for index, row in enumerate(ROWS))


PLAIN_MANIFEST = format_rows("{0},{1}\n", "file,label\n")
MANIFESTS = {
    "plain": PLAIN_MANIFEST,
    "no header": format_rows("{0}, {1}, 0\n"),
    "labels first": format_rows("{1},{0}\n", "symbol,image\n"),
    "Windows semicolons": format_rows('"{0}";"{1}"\r\n', "\ufeffFile;Class\r\n"),
    "tabs": format_rows("{0}\t{1}\n", "file\tlabel\n"),
    "row numbers": format_rows("{2},{0},{1}\n", ",file,symbol\n"),
    "title and empty rows": format_rows("{0},{1}\n\n", "My symbols\n\nfile,label\n"),
    "units row": format_rows("{0},{2},{1}\n", "file,size,label\n,mm,-\n"),
    "multiline comment": format_rows('{0},{1},"seen\ntwice"\n', "file,label,note\n"),
    "upper-case suffixes": PLAIN_MANIFEST.replace(".png", ".PNG"),
    "no suffixes": format_rows("{0},{1}\n", "id,label\n").replace(".png", ""),
    "foreign absolute paths": format_rows("C:\\data\\images\\{0},{1}\n", "file,label\n"),
    "URLs": format_rows("https://example.org/images/{0}?size=1,{1}\n", "url,label\n"),
    "path and file name": format_rows("images/{0},{0},{1}\n", "path,file,label\n"),
    "equivalent label columns": format_rows("{0},{1},is {1}\n", "file,class,category\n"),
}


@pytest.fixture
def flat_directory(tmp_path):
    root = tmp_path / "set [1]"
    write_images(root / "images", [name for name, _ in ROWS])
    return root


@pytest.fixture
def manifest_path(flat_directory):
    path = flat_directory / "labels.csv"
    path.write_text(PLAIN_MANIFEST)
    return path


@pytest.fixture
def batched_directory(flat_directory, manifest_path):
    (flat_directory / "more").mkdir()
    for name, _ in ROWS[9:]:
        shutil.move(flat_directory / "images" / name, flat_directory / "more")
    return flat_directory


@pytest.mark.parametrize("dialect", MANIFESTS)
def test_manifest_labels_images_as_directory_file_or_archive(manifest_path, dialect):
    directory = manifest_path.parent
    manifest_path.write_text(MANIFESTS[dialect], newline="")
    archive = shutil.make_archive(directory.parent / "set", "zip", directory)
    for source in (directory, manifest_path, archive):
        assert list_labeled_files(source) == ROWS


def test_build_stores_manifest_labels_as_text(manifest_path, build_store):
    store = build_store(manifest_path)
    labels = store.names.repeat(np.diff(store.offsets)).tolist()
    assert sorted(zip(map(os.path.basename, store.paths), labels, strict=True)) == ROWS


def test_manifest_is_read_from_parquet(flat_directory, tmp_path):
    (tmp_path / "table.csv").write_text(PLAIN_MANIFEST)
    parquet_path = flat_directory / "labels.parquet"
    duckdb.read_csv(str(tmp_path / "table.csv")).write_parquet(str(parquet_path))
    assert list_labeled_files(flat_directory) == list_labeled_files(parquet_path) == ROWS


def test_manifest_is_read_from_xlsx_with_numeric_cells(tmp_path):
    write_images(tmp_path, [f"{index}.png" for index in range(6)])
    rows = [["image_id", "label"], *([index, 10 + index % 2] for index in range(6))]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    (tmp_path / "~$labels.xlsx").write_bytes(b"Excel's lock file")
    expected = [(f"{index}.png", str(10 + index % 2)) for index in range(6)]
    assert list_labeled_files(tmp_path) == list_labeled_files(tmp_path / "labels.xlsx") == expected


def test_manifest_is_read_from_space_separated_text(flat_directory):
    (flat_directory / "list.txt").write_text(format_rows("images/{0} {1}\n"))
    assert list_labeled_files(flat_directory / "list.txt") == ROWS


def test_directory_is_rejected_with_several_manifests(manifest_path):
    shutil.copy(manifest_path, manifest_path.with_name("other.csv"))
    with pytest.raises(UserError, match="Several manifests"):
        list_source(manifest_path.parent)


def test_fit_folder_accepts_manifest(manifest_path):
    assert Classifier(adapt=False).fit_folder(manifest_path).classes_.tolist() == sorted(LABELS)


@pytest.mark.parametrize("source_name", [".", "labels.csv"])
def test_cached_store_is_rebuilt_after_manifest_edit(manifest_path, source_name):
    source = manifest_path.parent / source_name
    assert reptile.evaluate("handwriting", source, ways=6, episodes=2).ways == 6
    manifest_path.write_text(PLAIN_MANIFEST.replace(",007", ",7"))
    with pytest.raises(UserError, match=r"\b5\b"):
        reptile.evaluate("handwriting", source, ways=6, episodes=2)


INVALID_MANIFESTS = {
    "'gone.png', which is missing": PLAIN_MANIFEST.replace("0000.png", "gone.png"),
    "'gone', which is missing": MANIFESTS["no suffixes"].replace("0000,", "gone,"),
    "labels.csv does not pair": format_rows("{0}\n", "file\n"),
    "gives 0001.png no label": PLAIN_MANIFEST.replace("0001.png,7", "0001.png,"),
    r"\(writer, symbol\).*--label-column": format_rows("{0},{1},{1}\n", "file,writer,symbol\n"),
    r"\(class, target\).*--label-column": format_rows("{0},{1},{2}\n", "file,class,target\n"),
    r"row with no image path \(Total\)": PLAIN_MANIFEST + ",Total\n",
    "continuous scores": format_rows("{0},{2}.5\n", "file,score\n"),
}


@pytest.mark.parametrize("message", INVALID_MANIFESTS)
def test_manifest_error_names_cause(manifest_path, message):
    manifest_path.write_text(INVALID_MANIFESTS[message])
    with pytest.raises(UserError, match=message):
        list_source(manifest_path.parent)


def test_directories_are_rejected_if_manifest_contradicts_them(batched_directory):
    with pytest.raises(UserError, match="give different classes"):
        list_source(batched_directory)


def test_manifest_overrides_directories_if_passed_directly(batched_directory):
    assert list_labeled_files(batched_directory / "labels.csv") == ROWS


def test_manifest_overrides_directories_if_column_is_selected(batched_directory):
    assert list_labeled_files(batched_directory, label_column="label") == ROWS


def test_equal_file_names_are_resolved_by_label(tmp_path):
    root = write_drawings(tmp_path / "set", drawing_count=2)
    rows = [(f"{index}.png", f"class{label}") for index in range(2) for label in range(4)]
    (root / "labels.csv").write_text("".join(f"{name},{label}\n" for name, label in rows))
    assert list_labeled_files(root) == list_labeled_files(root / "labels.csv") == rows


def test_missing_file_is_not_resolved_to_equal_name_in_other_directory(tmp_path):
    root = write_drawings(tmp_path / "set", drawing_count=2)
    lines = [f"class{label}/0.png,class{label}\n" for label in (0, 1, 2, 3, 9)]
    (root / "labels.csv").write_text("".join(lines))
    with pytest.raises(UserError, match=r"class9/0\.png', which is missing"):
        list_source(root / "labels.csv")


@pytest.mark.parametrize("label_column", ["Symbol", "symbol", "3"])
def test_label_column_is_selected_by_name_or_number(manifest_path, label_column):
    manifest_path.write_text(format_rows("{0},{2},{1}\n", "file,label,Symbol\n"))
    assert list_labeled_files(manifest_path, label_column=label_column) == ROWS


@pytest.mark.parametrize("keyword", ["path_column", "label_column"])
def test_unknown_column_error_lists_header(manifest_path, keyword):
    option = f"--{keyword.replace('_', '-')}"
    with pytest.raises(UserError, match=rf"{option} 'typo' is not a column.*\(file, label\)"):
        list_source(manifest_path.parent, **{keyword: "typo"})


def test_label_column_is_rejected_without_manifest(tmp_path):
    with pytest.raises(UserError, match="apply to a manifest"):
        list_source(write_drawings(tmp_path), label_column="label")


def test_manifest_reports_labels_that_differ_in_case(manifest_path):
    manifest_path.write_text(PLAIN_MANIFEST.replace("0003.png,a b", "0003.png,A b."))
    assert (
        "Similar labels are separate classes: 'A b.' and 'a b'."
        in list_source(manifest_path).messages
    )


def test_column_of_split_names_is_not_label_column(manifest_path):
    text = format_rows("{0},{1},train\n", "file,symbol,partition\n")
    manifest_path.write_text(text.replace("猫,train", "猫,test"))
    examples = list_source(manifest_path).examples
    assert {example.label for example in examples if example.split == "test"} == {"猫"}


def test_column_of_split_names_is_rejected_as_only_label_candidate(manifest_path):
    text = format_rows("{0},train\n", "file,partition\n").replace("0.png,train", "0.png,test")
    manifest_path.write_text(text)
    with pytest.raises(UserError, match="--label-column"):
        list_source(manifest_path.parent)


# Label Studio numbers its tasks in the lexicographic order of the files, so IDs are not names.
NUMBERED_ROWS = sorted((f"{number}.png", f"class{(number - 1) // 4}") for number in range(1, 13))


def write_label_studio_export(root, path_format, rows=NUMBERED_ROWS):
    header = ["annotation_id", "annotator", "choice", "created_at", "id", "image", "lead_time"]
    with (root / "project.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for task_id, (name, label) in enumerate(rows, 1):
            date = f"2026-01-0{1 + task_id % 3}"
            path = path_format.format(name)
            writer.writerow([task_id, 1 + task_id % 2, label, date, task_id, path, 1.5])
    return root / "project.csv"


@pytest.fixture
def numbered_directory(tmp_path):
    return write_images(tmp_path / "set", [name for name, _ in NUMBERED_ROWS])


@pytest.mark.parametrize(
    "path_format",
    ["/data/upload/1/c4ca4238-{}", "/data/local-files/?d=my%20set/{}", "s3://bucket/set/{}"],
)
def test_label_studio_export_is_read_by_image_column(numbered_directory, path_format):
    path = write_label_studio_export(numbered_directory, path_format)
    assert list_labeled_files(numbered_directory) == list_labeled_files(path) == NUMBERED_ROWS


@pytest.mark.parametrize("name_format", ["my cat ({}).png", "c4ca4238-my_cat_{}.png"])
def test_label_studio_upload_matches_original_or_stored_name(tmp_path, name_format):
    write_images(tmp_path / "images", map(name_format.format, range(4)))
    rows = [(f"my_cat_{index}.png", "ab"[index % 2]) for index in range(4)]
    write_label_studio_export(tmp_path, "/data/upload/1/c4ca4238-{}", rows)
    expected = [(name_format.format(index), "ab"[index % 2]) for index in range(4)]
    assert list_labeled_files(tmp_path) == expected


def test_label_studio_export_is_rejected_with_multiple_choices(numbered_directory):
    rows = [("1.png", json.dumps({"choices": ["a", "b"]})), *NUMBERED_ROWS[1:]]
    write_label_studio_export(numbered_directory, "{}", rows)
    with pytest.raises(UserError, match=r"1\.png several labels"):
        list_source(numbered_directory)


def test_row_ids_are_not_used_if_file_names_are_unresolved(numbered_directory):
    write_label_studio_export(numbered_directory, "renamed-{}")
    with pytest.raises(UserError, match=r"could both name the images.\s.*--path-column"):
        list_source(numbered_directory)


@pytest.fixture
def ambiguous_manifest(numbered_directory):
    lines = [
        f"{row_id},{name.removesuffix('.png')},{label}\n"
        for row_id, (name, label) in enumerate(NUMBERED_ROWS, 1)
    ]
    (numbered_directory / "labels.csv").write_text("".join(["id,scan,label\n", *lines]))
    return numbered_directory / "labels.csv"


def test_manifest_error_names_both_possible_path_columns(ambiguous_manifest):
    with pytest.raises(UserError, match=r"'id'.*'scan'.*\s.*--path-column"):
        list_source(ambiguous_manifest)


def test_path_column_resolves_ambiguity(ambiguous_manifest):
    assert list_labeled_files(ambiguous_manifest, path_column="scan") == NUMBERED_ROWS


def write_split_manifests(root, file_name, header, format_row, splits=("train", "valid")):
    """Write each split's images with a manifest, and return the (split, label) of each image."""
    labels = ["target", "Big cat", "7"]
    for offset, split in enumerate(splits):
        names = [f"{index}.png" for index in range(3)]
        write_images(root / split, names)
        lines = [format_row(name, (index + offset) % 3, labels) for index, name in enumerate(names)]
        (root / split / file_name).write_text("\n".join([header, *lines]))
    return [("train", label) for label in labels] + [
        ("validation", label) for label in labels[1:] + labels[:1]
    ]


def format_json_row(name, class_index, labels):
    return json.dumps({"file_name": name, "label": labels[class_index]})


def format_one_hot_row(name, class_index, labels):
    return ", ".join([name, *(str(int(index == class_index)) for index in range(len(labels)))])


@pytest.mark.parametrize(
    ("file_name", "header", "format_row"),
    [
        ("metadata.jsonl", "", format_json_row),
        ("_classes.csv", "filename, target, Big cat, 7", format_one_hot_row),
    ],
)
def test_manifest_in_each_split_gives_labels_and_splits(tmp_path, file_name, header, format_row):
    expected = write_split_manifests(tmp_path, file_name, header, format_row)
    assert [
        (example.split, example.label) for example in list_source(tmp_path).examples
    ] == expected


def write_one_hot_manifest(root, header, rows):
    write_images(root, [f"{index}.png" for index in range(len(rows))])
    lines = [f"{index}.png,{cells}" for index, cells in enumerate(rows)]
    (root / "classes.csv").write_text("\n".join([header, *lines]))
    return root


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("file,a,b", ["1.0,0.0", "0.0,1.0"]),
        ("file,a,b", ["1,", ",1"]),
        ("file,a,b,unused", ["1,0,0", "0,1,0"]),
        ("file,a,b,comment", ["1,0,blurred", "0,1,"]),
        ("file,a,b\n,-,-", ["1,0", "0,1"]),
    ],
    ids=["floats", "empty zeros", "unused class", "comment", "units row"],
)
def test_one_hot_columns_give_class_names(tmp_path, header, rows):
    root = write_one_hot_manifest(tmp_path, header, rows)
    assert list_labeled_files(root) == [("0.png", "a"), ("1.png", "b")]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("1,1", r"4\.png several labels \(a, b\)"),
        ("0,0", r"4\.png no label"),
        ("0,N/A", r"'N/A' in the one-hot column b of 4\.png"),
    ],
)
def test_one_hot_row_is_rejected_without_exactly_one_class(tmp_path, cells, message):
    root = write_one_hot_manifest(tmp_path, "file,a,b", ["1,0", "0,1"] * 2 + [cells])
    with pytest.raises(UserError, match=message):
        list_source(root)


def test_one_hot_columns_are_ambiguous_beside_categorical_column(tmp_path):
    rows = ["cat,1,0", "cat,0,1", "dog,1,0", "dog,0,1"]
    with pytest.raises(UserError, match=r"\(species, male, female\).*--label-column"):
        list_source(write_one_hot_manifest(tmp_path, "file,species,male,female", rows))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"file_name": "2.png"', "Line 3 of .* is not valid JSON"),
        ('["2.png", "a"]', "Line 3 of .* is not a JSON object"),
        ('{"file_name": "2.png", "label": null}', r"2\.png no label"),
        ('{"file_name": "2.png", "label": ["a", "b"]}', r"2\.png several labels"),
    ],
)
def test_json_lines_error_names_invalid_line(tmp_path, line, message):
    write_images(tmp_path, ["0.png", "1.png", "2.png"])
    lines = [format_json_row(f"{index}.png", index, "ab") for index in range(2)]
    (tmp_path / "metadata.jsonl").write_text("\n".join([*lines, line]))
    with pytest.raises(UserError, match=message):
        list_source(tmp_path)


@requires_shared_data
@pytest.mark.slow
def test_grocery_list_is_read_as_manifest(tmp_path):
    shutil.unpack_archive(SHARED_DATA / "grocery.zip", tmp_path)
    assert len({label for _, label in list_labeled_files(tmp_path / "grocery" / "train.txt")}) == 81
