"""Sheets of ratings with statistics, raters' names and merged cells. The ratings are synthetic."""

import openpyxl
import pytest

from norglm.errors import UserError
from norglm.translate.ratings import summarize_ratings
from tests.io.support import write_workbook

RATINGS = ["5,5,4", "2,2,2", "1,3,3"]
# The observed agreement is 5/9, and the chance agreement is 19/81.
EXPECTED = {"mean": 3, "kappa": (5 / 9 - 19 / 81) / (1 - 19 / 81), "items": 3, "ratings": 9}
HEADER = "fluency_1,fluency_2,fluency_3"


def summarize_table(directory, header, extra_cells=("", "", ""), last_row=""):
    lines = [
        f"{index},{ratings}{extra}" for index, (ratings, extra) in enumerate(zip(RATINGS, extra_cells, strict=True))
    ]
    (directory / "a.csv").write_text("\n".join([f"item,{header}", *lines, last_row]))
    return summarize_ratings(str(directory / "a.csv"))


@pytest.mark.parametrize(
    "header",
    [
        "fluency_Sumeet,fluency_Meander,fluency_Max",
        "summary_fluency_1,summary_fluency_2,summary_fluency_3",
        "Kari fluency,Ola fluency,Min fluency",
    ],
)
def test_a_raters_name_is_not_a_statistic(tmp_path, header):
    assert summarize_table(tmp_path, header)["fluency"] == pytest.approx(EXPECTED)


@pytest.mark.parametrize("column", ["fluency_median", "MeanFluency", "fluency_max", "Fluency (flertall)"])
def test_a_column_of_statistics_is_not_a_rater(tmp_path, column):
    result = summarize_table(tmp_path, f"{HEADER},{column}", (",5", ",2", ",3"))
    assert (result["fluency"], result["ignored_columns"]) == (pytest.approx(EXPECTED), [column])


@pytest.mark.parametrize("row", ["Average,3,3,3", "Gjennomsnitt:,2.67,3.33,3", "Grand total,8,10,9"])
def test_a_row_of_statistics_is_not_an_item(tmp_path, row):
    result = summarize_table(tmp_path, HEADER, last_row=row)
    assert (result["fluency"], result["ignored_rows"]) == (pytest.approx(EXPECTED), 1)


@pytest.mark.parametrize("columns", [("item", "rater", "fluency"), ("rater", "item", "fluency")])
@pytest.mark.parametrize(
    ("raters", "statistic_rows"),
    [
        (["Min", "Kari", "Ola"], {}),
        (["Kari", "Max", "Sum"], {}),
        (["Kari", "Max", "Ola"], {}),  # Max gives the highest rating of every item.
        (["Min", "Alpha", "SD"], {"Median": [5, 2, 3]}),
        (["Kari", "Ola", "Per"], {"Sum": [14, 6, 7]}),
        (["Kari", "Ola", "Per"], {"Min": [4, 2, 1], "Max": [5, 2, 3]}),
        (["Kari", "Ola", "Per"], {"Min": [4, 2, 1], "SD": [0.58, 0, 1.15]}),
    ],
)
def test_a_rater_named_as_a_statistic_is_identified_by_its_values(tmp_path, columns, raters, statistic_rows):
    values_by_rater = dict(zip(raters, zip(*(row.split(",") for row in RATINGS), strict=True), strict=True))
    rows = [
        {"item": item, "rater": rater, "fluency": value}
        for rater, values in (values_by_rater | statistic_rows).items()
        for item, value in enumerate(values)
    ]
    rows.append({"item": "", "rater": "Sum", "fluency": 27})
    lines = [columns, *([str(row[column]) for column in columns] for row in rows)]
    (tmp_path / "a.csv").write_text("\n".join(map(",".join, lines)))
    result = summarize_ratings(str(tmp_path / "a.csv"))
    assert (result["fluency"], result["ignored_rows"]) == (pytest.approx(EXPECTED), 1 + 3 * len(statistic_rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((HEADER, ("", "", ""), ",3,3,3"), "line 5: item or id or sample is empty"),
        ((f"{HEADER},system", (",a", ",", ",b")), "line 3: system is empty"),
        (("title_fluency_1,body_fluency_1,body_fluency_2",), "both rate fluency for rater 1"),
        (("fluency_1,fluency_1,fluency_2",), "two columns are named fluency_1"),
    ],
)
def test_an_ambiguous_sheet_is_rejected(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        summarize_table(tmp_path, *arguments)


def test_merged_cells_are_expanded_and_several_sheets_are_rejected(tmp_path):
    cells = [["system", "fluency_1", "fluency_2"], ["a", 5, 5], [None, 1, 1], ["b", 2, 2]]
    path = write_workbook(tmp_path / "a.xlsx", cells, merged=["A2:A3"])
    assert {name: metrics["fluency"]["mean"] for name, metrics in summarize_ratings(str(path))["by_set"].items()} == {
        "a": 3,
        "b": 2,
    }
    workbook = openpyxl.load_workbook(path)
    workbook.create_sheet("Mer").append(["fluency_Kari", "fluency_Ola"])
    workbook.save(path)
    with pytest.raises(UserError, match="sheets Sheet and Mer"):
        summarize_ratings(str(path))
