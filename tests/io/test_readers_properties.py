"""Property tests: any table round-trips through every file format."""

import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from norglm.errors import UserError
from norglm.io.remote_files import describe_local_file
from norglm.tasks import reading

COLUMNS = ["article", "summary", "note"]
CELL = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]) | st.sampled_from(list(',;|"\n æ')), max_size=20)
ROWS = st.lists(st.lists(CELL, min_size=3, max_size=3).filter(lambda row: "".join(row).strip()), min_size=1, max_size=6)


def write_and_read(tmp_path_factory, name, content):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    rows = reading.read_columns(describe_local_file(path), {column: [column] for column in COLUMNS})
    return [[reading.convert_to_text(value, "") for value in row.values()] for _, row in rows]


def normalize_rows(rows):
    return [[reading.convert_to_text(cell, "") for cell in row] for row in rows]


@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n"]), st.sampled_from(["", "Tabell 1"]), st.data())
def test_csv_round_trip(tmp_path_factory, rows, separator, line_end, title, data):
    quoting = data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    header = list(map(data.draw(st.sampled_from([str.lower, str.upper, str.title])), COLUMNS))
    writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=line_end, quoting=quoting)
    writer.writerows([*[[title]] * bool(title), header, *rows, ["", "", ""]])
    name, encoding = data.draw(st.sampled_from([("a.csv", "utf-8"), ("a.CSV", "utf-8-sig"), ("a.tsv.gz", "utf-8")]))
    assert write_and_read(tmp_path_factory, name, text.getvalue().encode(encoding)) == normalize_rows(rows)


@given(ROWS, st.booleans())
def test_json_and_parquet_round_trip(tmp_path_factory, rows, ensure_ascii):
    records = [dict(zip(COLUMNS, row, strict=True)) for row in rows]
    pq.write_table(pa.Table.from_pylist(records), parquet := io.BytesIO())
    contents = {
        "a.jsonl": "\r\n\n".join(json.dumps(record, ensure_ascii=ensure_ascii) for record in records).encode(),
        "a.json": json.dumps({"data": records}, ensure_ascii=ensure_ascii, indent=1).encode("utf-8-sig"),
        "a.parquet": parquet.getvalue(),
    }
    for name, content in contents.items():
        assert write_and_read(tmp_path_factory, name, content) == normalize_rows(rows), name


@given(st.binary(max_size=200), st.sampled_from(["a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx", "a.jsonl.zst"]))
def test_any_bytes_give_no_rows_or_a_message_that_names_the_file(tmp_path_factory, content, name):
    try:
        assert write_and_read(tmp_path_factory, name, content) == []
    except UserError as error:
        assert name in str(error)
