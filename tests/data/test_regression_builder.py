import numpy as np
import pandas as pd
import pytest

import reptile
from reptile import UserError
from reptile.data.tabular import frame
from reptile.data.tabular.encoding import unstandardize_values
from tests.support.datasets import VISIT_COLUMNS, make_visit_table, write_table

TASK_COLUMN = VISIT_COLUMNS["task"]


@pytest.fixture
def build_table_store(tmp_path):
    def build(table, **options):
        return reptile.build(table, tmp_path / "store.h5", force=True, **VISIT_COLUMNS | options)

    return build


@pytest.fixture
def table():
    return make_visit_table(10)


def replace_column(table, name, cells):
    return table | {name: np.resize(cells, len(table["score"]))}


def write_parquet(path, table):
    pd.DataFrame(table).to_parquet(path / "table.parquet")
    return path / "table.parquet"


def write_xlsx(path, table):
    pd.DataFrame(table).to_excel(path / "table.xlsx", startrow=2, startcol=1)
    return path / "table.xlsx"


def write_csv_with_bom_and_title(path, table):
    csv_path = write_table(path / "table.csv", table)
    csv_path.write_bytes(b"\xef\xbb\xbfVisits, 2024\r\n\r\n" + csv_path.read_bytes())
    return csv_path


def write_csv_with_no_break_spaces(path, table):
    wards = [ward if index % 2 else f"{ward}\xa0" for index, ward in enumerate(table["ward"])]
    task_ids = [task_id.replace(" ", "\xa0") for task_id in table[TASK_COLUMN]]
    return write_table(path / "table.csv", table | {"ward": wards, TASK_COLUMN: task_ids})


def write_tsv(path, table):
    return write_table(path / "table.tsv", table, delimiter="\t")


def write_csv_with_decimal_commas(path, table):
    columns = {
        name: [str(value).replace(".", ",") for value in table[name]] for name in ("dose", "score")
    }
    return write_table(path / "table.csv", table | columns, delimiter=";")


def write_shuffled_csv(path, table):
    order = np.random.default_rng(0).permutation(len(table["day"]))
    return write_table(path / "table.csv", table, order)


def test_build_assigns_whole_tasks_to_splits(build_table_store):
    store = build_table_store(make_visit_table())
    assert len(store.names) == 60
    assert set(store.splits) == {"train", "validation", "test"}


def test_build_reports_feature_columns(build_table_store, table, capsys):
    build_table_store(table, ignore=["day"])
    assert "from dose, ward (text)" in capsys.readouterr().err


def test_build_standardizes_by_training_tasks_only(build_table_store, table):
    store = build_table_store(table, ignore=["day"])
    schema = store.preprocessing.table
    train_index = store.get_class_index("train")
    is_train = np.isin(table[TASK_COLUMN], train_index.names)
    assert schema.target.mean == pytest.approx(table["score"][is_train].mean())
    assert schema.features[0].scale == pytest.approx(table["dose"][is_train].std())
    targets = unstandardize_values(store.targets[train_index.all_rows], schema.target)
    assert np.sort(targets) == pytest.approx(np.sort(table["score"][is_train]), abs=1e-4)


@pytest.mark.parametrize(
    "write_file",
    [
        write_parquet,
        write_xlsx,
        write_csv_with_bom_and_title,
        write_csv_with_no_break_spaces,
        write_tsv,
        write_csv_with_decimal_commas,
        write_shuffled_csv,
    ],
)
def test_build_gives_same_store_for_any_file_format(build_table_store, table, tmp_path, write_file):
    expected = build_table_store(table).data_sha256
    assert build_table_store(write_file(tmp_path, table)).data_sha256 == expected


@pytest.mark.parametrize(
    "times",
    [
        *(
            pd.period_range("2020", periods=30, freq=freq)
            for freq in ("Y", "Q", "M", "W", "D", "h")
        ),
        pd.timedelta_range("90s", periods=30, freq="13h"),
        pd.timedelta_range("90s", periods=30, freq="13h").as_unit("s"),
        pd.date_range("2020", periods=30, freq="13h", tz="Europe/Berlin"),
    ],
    ids=lambda times: str(times.dtype),
)
def test_build_gives_same_store_for_data_frame_and_parquet(
    build_table_store, table, tmp_path, times
):
    data_frame = pd.DataFrame(table | {"day": times[table["day"] % len(times)]})
    data_frame.loc[3, "day"] = pd.NaT
    expected = build_table_store(data_frame, order="day").data_sha256
    assert (
        build_table_store(write_parquet(tmp_path, data_frame), order="day").data_sha256 == expected
    )


def test_build_skips_and_reports_row_without_target(build_table_store, table, capsys):
    scores = table["score"].tolist()
    scores[2] = ""
    assert len(build_table_store(table | {"score": scores}).inputs) == len(scores) - 1
    assert "Skipped rows of the table with no score: 3." in capsys.readouterr().err


def test_build_skips_and_reports_task_with_one_row(build_table_store, table, capsys):
    table[TASK_COLUMN][3] = "alone"
    assert len(build_table_store(table).inputs) == len(table["score"]) - 1
    assert "only one row: <b>site</b> alone" in capsys.readouterr().err


def test_build_adds_indicator_for_missing_feature(build_table_store, table):
    store = build_table_store(replace_column(table, "dose", ["1.5", "N/A", "2"]))
    assert store.preprocessing.table.features[1].has_missing_values
    assert np.isfinite(store.inputs).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "scroe"}, "no column 'scroe'.*Did you mean score"),
        ({"target": None}, "needs both --task"),
        ({"target": "ward"}, "must contain numbers"),
        ({"ignore": ["color"]}, "no column 'color'"),
        ({"order": "ward"}, "must contain numbers, or dates"),
        ({"task": "day"}, "0 tasks with enough rows"),
        ({"ignore": ["day", "dose", "ward"]}, "no feature column that varies"),
    ],
)
def test_build_rejects_invalid_column_option(build_table_store, table, options, message):
    with pytest.raises(UserError, match=message):
        build_table_store(table, **options)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "<0.1"], "row 3 .*'<0.1', which is not a number"),
        (["1.5", "2.5", "6 0"], "row 3 .*'6 0', which is not a number"),
        (["01/02/2024", "03/04/2024", "05/06/2024"], "the day or the month may come first"),
        (["15/03/55", "15/03/72", "15/03/90"], "row 1 .*its century is ambiguous"),
        (["1,234", "2,345", "3,456"], "decimals or thousands"),
    ],
)
def test_build_rejects_ambiguous_cell(build_table_store, table, cells, message):
    with pytest.raises(UserError, match=message):
        build_table_store(replace_column(table, "dose", cells))


def test_build_encodes_codes_with_underscores_as_categories(build_table_store, table):
    store = build_table_store(replace_column(table, "dose", ["1_12", "11_2"]))
    assert store.preprocessing.table.features[1].categories == ("11_2", "1_12")


def test_build_keeps_task_ids_that_are_equal_as_numbers(build_table_store, table):
    task_ids = ["1", "1.0", "1.1", "1.10", "2", "2.0"]
    assert (
        build_table_store(replace_column(table, TASK_COLUMN, task_ids)).names.tolist() == task_ids
    )


@pytest.mark.parametrize("name", ["__index_level_0__", "Unnamed: 0", "rownames", "Row.names"])
def test_build_excludes_saved_row_index_from_features(build_table_store, table, name):
    expected = build_table_store(table).preprocessing
    assert build_table_store(table | {name: np.argsort(table["score"])}).preprocessing == expected


def test_build_rejects_overlong_task_id(build_table_store, table):
    table[TASK_COLUMN][:2] = ["x" * 100_000] * 2
    with pytest.raises(UserError, match="has 100,000 characters; the limit is 512"):
        build_table_store(table)


def test_build_does_not_scan_all_names_for_each_column(build_table_store, table, monkeypatch):
    normalized_names = []

    def record_name(name):
        normalized_names.append(name)
        return name

    monkeypatch.setattr(frame, "normalize_column_name", record_name)
    wide_table = table | {f"x{index}": table["dose"] for index in range(200)}
    build_table_store(wide_table)
    assert len(normalized_names) < 10 * len(wide_table)
