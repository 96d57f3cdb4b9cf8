import openpyxl

from tests.data.sources.helpers import list_labeled_files, write_images


def test_roboflow_split_may_have_one_class(tmp_path):
    write_images(tmp_path, ["train/0.png", "train/1.png", "valid/2.png"])
    (tmp_path / "train/_classes.csv").write_text("filename, a, b\n0.png, 1, 0\n1.png, 0, 1\n")
    (tmp_path / "valid/_classes.csv").write_text("filename, a, b\n2.png, 0, 1\n")
    assert list_labeled_files(tmp_path) == [("0.png", "a"), ("1.png", "b"), ("2.png", "b")]


def test_csv_is_preferred_to_workbook_of_same_name(tmp_path):
    write_images(tmp_path, ["0.png", "1.png"])
    rows = [("file", "label"), ("0.png", "a"), ("1.png", "b")]
    (tmp_path / "labels.csv").write_text("\n".join(map(",".join, rows)))
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    assert list_labeled_files(tmp_path) == rows[1:]
