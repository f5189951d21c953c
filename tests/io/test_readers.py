import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from norglm.errors import UserError
from norglm.io import readers
from norglm.io.readers import InvalidRecord
from norglm.io.remote_files import describe_local_file
from tests.io.support import compress_long_window_zstd

RECORDS = [{"text": f"Blåbær nummer {index}"} for index in range(2000)]
JSON_LINES = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in RECORDS).encode()


COMPRESSORS = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress, ".zst": compress_long_window_zstd}


def write_and_read(path, content, *options):
    path.write_bytes(content)
    return list(readers.read_records(describe_local_file(path), *options))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_frame_of_a_compressed_file_is_read(tmp_path, suffix):
    frames = COMPRESSORS[suffix](JSON_LINES[:999]) + COMPRESSORS[suffix](JSON_LINES[999:])
    assert [record for _, record in write_and_read(tmp_path / f"A.JSONL{suffix.upper()}", frames)] == RECORDS


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-20], lambda data: data[:12] + bytes(40) + data[52:], lambda _: JSON_LINES]
)
def test_the_error_for_a_corrupt_file_names_it(tmp_path, suffix, corrupt):
    with pytest.raises(UserError, match=r"a\.jsonl.* is corrupt"):
        write_and_read(tmp_path / f"a.jsonl{suffix}", corrupt(COMPRESSORS[suffix](JSON_LINES)))


def test_a_truncated_json_lines_file_is_rejected(tmp_path):
    with pytest.raises(UserError, match="ends in the middle of line 2000"):
        write_and_read(tmp_path / "a.jsonl", JSON_LINES[:-5])


def test_json_lines_with_byte_order_marks_blank_lines_and_nonstandard_values(tmp_path):
    content = '\ufeff{"text": "a\u2028b"}\r\n\r\n  \n{"text": "\\ud800", "x": NaN}\n[1]\n\ufeff{"text": "c"}'.encode()
    records = [
        (line, record.reason if isinstance(record, InvalidRecord) else record["text"])
        for line, record in write_and_read(tmp_path / "a.jsonl", content)
    ]
    assert records == [(1, "a\u2028b"), (4, "\ud800"), (5, "invalid_json"), (6, "c")]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("unit", "expected"),
    [
        ("paragraph", [(2, "a\nb"), (6, "c")]),
        ("line", [(2, "a"), (3, "b"), (6, "c")]),
        ("file", [(2, "a\nb\n \n\nc")]),
    ],
)
def test_text_is_split_by_text_unit(tmp_path, line_ending, unit, expected):
    records = write_and_read(tmp_path / "a.txt", "\na\nb\n \n\nc".replace("\n", line_ending).encode(), unit)
    assert [(line, record["text"].strip()) for line, record in records] == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_text_file_must_be_utf8(tmp_path, encoding):
    with pytest.raises(UserError, match="is not UTF-8"):
        write_and_read(tmp_path / "a.txt", "blåbær".encode(encoding))


@pytest.mark.parametrize("content", [b"x" * 101, b"xxxxxxxxx\n" * 11])
def test_a_document_over_the_size_limit_is_rejected(tmp_path, monkeypatch, content):
    monkeypatch.setattr(readers.record, "MAX_RECORD_SIZE", 100)
    with pytest.raises(UserError, match="line 1: one document is over 100 characters"):
        write_and_read(tmp_path / "a.txt", content)


def test_a_json_line_over_the_size_limit_is_skipped_without_being_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(readers.record, "MAX_RECORD_SIZE", 100_000)
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"text": "' + b"x" * 50_000_000 + b'"}\n{"text": "b"}'))
    tracemalloc.start()
    (_, first), second = readers.read_records(describe_local_file(path))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (first.reason, second) == ("too_large", (2, {"text": "b"}))
    assert peak_bytes < 5_000_000


def test_a_line_in_another_encoding_is_one_invalid_record(tmp_path):
    records = write_and_read(
        tmp_path / "RC_2020-01.zst", compress_long_window_zstd('{"text": "blå"}\n'.encode("cp1252") + JSON_LINES)
    )
    assert (records[0][1].reason, len(records)) == ("not_utf8", 2001)


ROWS = [["1", 'Hei, sa hun; "ja".\nNy linje'], ["2", "Blåbær | multer"], ["3", "10,5"]]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("columns", [["text"], []])
@pytest.mark.parametrize("preamble", ["", "\ufeff", "Artikler, 2024\r\n\r\n", "sep=;\r\n", "Text{0}\r\n{0}\r\n"])
def test_separator_and_header_are_detected(tmp_path, separator, preamble, columns):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([["ID", " Text "], *ROWS[:2], [], ["", ""], ROWS[2]])
    if not columns and separator in preamble.replace("{0}", ""):
        preamble = ""  # Without column names to search for, such a title cannot be told from a header.
    records = write_and_read(
        tmp_path / "a.csv", (preamble.format(separator) + table.getvalue()).encode(), "line", columns
    )
    assert [[readers.get_field(row, "id"), readers.get_field(row, "text")] for _, row in records] == ROWS


def test_a_single_column_keeps_its_unquoted_commas(tmp_path):
    records = write_and_read(tmp_path / "a.csv", b"text\nen, to\ntre, fire\n", "line", ["text"])
    assert records == [(2, {"text": "en, to"}), (3, {"text": "tre, fire"})]


def test_a_row_with_extra_cells_is_invalid_and_a_stray_quote_is_an_error(tmp_path):
    rows = b"id,text\n1,a\n2,b, c\n3,d\n4,e\n"
    assert write_and_read(tmp_path / "a.csv", rows, "line", ["text"])[1] == (3, InvalidRecord("extra_cells", "2,b,c"))
    with pytest.raises(UserError, match=r"a\.csv, line 6: the row is truncated or wrongly quoted"):
        write_and_read(tmp_path / "a.csv", rows + b'5,"f\n6,g\n', "line", ["text"])
    with pytest.raises(UserError, match="two columns are named text"):
        write_and_read(tmp_path / "a.csv", b"text,Text\na,b\n", "line", ["text"])


def encode_parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, **options)
    return sink.getvalue()


def test_parquet_is_read_across_row_groups_and_rejected_if_truncated(tmp_path):
    times = pa.array(range(2000), pa.timestamp("ns"))
    content = encode_parquet(pa.Table.from_pylist(RECORDS).append_column("time", times), row_group_size=700)
    records = write_and_read(tmp_path / "a.parquet", content)
    assert [(row, {"text": record["text"]}) for row, record in records] == list(enumerate(RECORDS, start=1))
    with pytest.raises(UserError, match=r"a\.parquet is corrupt"):
        write_and_read(tmp_path / "a.parquet", content[:-20])


def test_a_parquet_row_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(readers.record, "MAX_RECORD_SIZE", 10_000)
    table = pa.table({"text": ["a", "x" * 20_000, "b", "c"]})
    assert [
        row
        for row, record in write_and_read(tmp_path / "a.parquet", encode_parquet(table))
        if record == InvalidRecord("too_large")
    ] == [2]
    with pytest.raises(UserError, match="row 2: a document is over 10,000 bytes"):
        write_and_read(tmp_path / "a.parquet", encode_parquet(table, row_group_size=1))


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("offset", [0, 30])
def test_corruption_in_a_later_frame_is_not_treated_as_end_of_file(tmp_path, suffix, offset):
    second_frame = bytearray(COMPRESSORS[suffix](JSON_LINES))
    second_frame[offset] ^= 0x55
    with pytest.raises(UserError, match="is corrupt"):
        write_and_read(tmp_path / f"a.jsonl{suffix}", COMPRESSORS[suffix](JSON_LINES) + second_frame)


def test_xz_may_have_padding_between_streams_but_not_a_long_run_of_zeros(tmp_path):
    assert len(write_and_read(tmp_path / "a.jsonl.xz", (lzma.compress(JSON_LINES) + bytes(4)) * 2)) == 4000
    with pytest.raises(UserError, match="is corrupt"):
        write_and_read(tmp_path / "a.jsonl.xz", lzma.compress(JSON_LINES) + bytes(5000))


def test_a_quote_that_spans_rows_of_a_ragged_tsv_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"line 2: .* spans other rows"):
        write_and_read(tmp_path / "a.tsv", b'id\ttext\n1\t"a\n2\tb"\n3\n4\td\n', "line", ["text"])


@pytest.mark.parametrize("line_ending", ["\r", "\r\n"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz"])
@pytest.mark.parametrize("stream_json", [False, True])
def test_json_lines_may_have_any_line_ending(tmp_path, name, line_ending, stream_json):
    content = JSON_LINES.replace(b"\n", line_ending.encode())
    content = gzip.compress(content) if name.endswith(".gz") else content
    assert write_and_read(tmp_path / name, content, "line", (), stream_json) == list(enumerate(RECORDS, start=1))


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("fences", [("```", "```"), ("\n```data", "```\n\n"), ("~~~data", "~~~\n")])
@pytest.mark.parametrize(
    ("name", "body", "expected_texts"),
    [
        ("a.csv", "text\nHei\nHa det", ["Hei", "Ha det"]),
        ("a.csv", 'text,id\n"Kode:\n```\nx\n```",1\n```,2', ["Kode:\n```\nx\n```", "```"]),
        ("a.tsv", 'id\ttext\n1\t"Hei" sa hun\n2\tHa det', ['"Hei" sa hun', "Ha det"]),
        ("a.jsonl", '{"text": "Hei"}\n{"text": "```"}', ["Hei", "```"]),
        ("a.json", '{\n"rows": [{"text": "Hei"}, {"text": "```"}]\n}', ["Hei", "```"]),
    ],
)
def test_a_code_fence_around_a_file_is_not_data(tmp_path, name, body, expected_texts, fences, line_ending):
    content = f"{fences[0]}\n{body}\n{fences[1]}".replace("\n", line_ending).encode()
    records = write_and_read(tmp_path / name, content, "line", ["text"])
    assert [record["text"] for _, record in records] == expected_texts


def test_a_code_fence_between_rows_is_an_error_only_in_a_fenced_table(tmp_path):
    path = tmp_path / "a.csv"
    with pytest.raises(UserError, match=r"line 7: there is text after the Markdown code fence .* on line 5"):
        write_and_read(path, b"Her er tabellen:\n```csv\ntext\nHei\n```\n\nLykke til!\n", "line", ["text"])
    records = write_and_read(path, b"text\nHei\n```\nHa det\n```\n", "line", ["text"])
    assert records == [(2, {"text": "Hei"}), (3, {"text": "```"}), (4, {"text": "Ha det"})]
    assert write_and_read(path, b"```csv\na,b\n```\n", "line", None) == [(2, {"0": "a", "1": "b"})]
