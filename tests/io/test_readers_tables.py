"""Tables as Excel, PowerShell, pandas and scripts write them."""

import gzip
import json
import zipfile

import pandas as pd
import pytest

from norglm.errors import UserError
from norglm.io import readers
from norglm.io.encoding import decode_text
from norglm.io.readers import xlsx
from norglm.io.remote_files import describe_local_file
from norglm.quickstart.sample import generate_news_item
from norglm.tasks import reading
from tests.io.support import write_workbook

ROWS = [["Rømmegrøt – på seteren", "«Ærlig» til 5 €"], ["Åtte öar", "é"]]
FRAME = pd.DataFrame(ROWS, columns=["a", "b"])


def read_rows(path, content=None, names="ab"):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    rows = reading.read_columns(describe_local_file(path), {name: [name] for name in names})
    return [
        [reading.convert_to_text(value, f"{source_location}: {name}") for name, value in row.items()]
        for source_location, row in rows
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", FRAME.to_csv(sep=";", index=False, lineterminator="\r\n")),
        ("a.jsonl", FRAME.to_json(orient="records", lines=True, force_ascii=False)),
        ("a.json", FRAME.to_json(orient="records", force_ascii=False)),
    ],
)
def test_windows_encodings_read_like_utf8(tmp_path, name, content, encoding):
    assert read_rows(tmp_path / name, content.encode(encoding)) == ROWS


@pytest.mark.parametrize("row_count", [2, 300])
def test_utf8_with_a_windows_1252_row_is_rejected(tmp_path, row_count):
    content = pd.DataFrame({"a": [generate_news_item(index)["text"] for index in range(row_count)], "b": "x"}).to_csv(
        index=False
    )
    assert len(read_rows(tmp_path / "a.csv", content.encode("cp1252"))) == row_count
    with pytest.raises(UserError, match="or is a mix"):
        read_rows(tmp_path / "a.csv", content.encode() + "blå,øl\n".encode("cp1252"))


def test_a_charset_declaration_in_a_cell_is_text(tmp_path):
    assert read_rows(tmp_path / "a.csv", "a,b\n<meta charset=windows-1252>,på\n") == [
        ["<meta charset=windows-1252>", "på"]
    ]


@pytest.mark.parametrize("cell", ["½", "om ² \u200b været °", "og \xad"])
def test_valid_utf8_with_unusual_characters_is_not_read_as_windows_1252(cell):
    assert decode_text(f"a,b\n{cell},0\n".encode()) == f"a,b\n{cell},0\n"


def test_a_json_array_named_jsonl(tmp_path):
    assert read_rows(tmp_path / "a.jsonl", FRAME.to_json(orient="records")) == ROWS


def test_streamed_tables_must_be_utf8(tmp_path, monkeypatch):
    content = FRAME.to_csv().encode("cp1252")
    with pytest.raises(UserError, match="is not UTF-8"):
        read_rows(tmp_path / "a.csv.gz", gzip.compress(content))
    monkeypatch.setattr(readers, "MAX_DECODED_BYTES", 10)
    with pytest.raises(UserError, match="is not UTF-8"):
        read_rows(tmp_path / "a.csv", content)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["list", "dict", "index", "split"])
def test_json_by_column_gives_a_row_per_index(tmp_path, orient, indent):
    assert read_rows(tmp_path / "a.json", json.dumps(FRAME.to_dict(orient), indent=indent)) == ROWS


def test_json_lines_of_lists_are_not_columns(tmp_path):
    assert read_rows(tmp_path / "a.jsonl", '{"a": [1, 2], "b": [3, 4]}\n' * 2) == [["1\n2", "3\n4"]] * 2


@pytest.mark.parametrize("plain_row_count", [0, 300])
@pytest.mark.parametrize(
    "rows",
    [
        [['"Sult"', "bok"], ['"Nei," sa hun.', "sitat"]],
        [["en", '"aldri lukket'], ["to", "vanlig"], ["tre", 'dekk på 17"']],
    ],
)
def test_quotes_in_an_unquoted_tsv_are_text(tmp_path, rows, plain_row_count):
    rows = [["x", "y"]] * plain_row_count + rows
    assert read_rows(tmp_path / "a.tsv", "".join("\t".join(row) + "\n" for row in [["a", "b"], *rows])) == rows


@pytest.mark.parametrize("separator", ",;")
def test_a_stray_quote_that_joins_rows_is_an_error(tmp_path, separator):
    with pytest.raises(UserError, match=r"line 3: .* spans other rows"):
        read_rows(tmp_path / "a.csv", 'a,b\nen,1\nto,"åpen\ntre,3\nfire,17"\n'.replace(",", separator))


def test_a_stray_quote_is_an_error_among_correctly_quoted_rows(tmp_path):
    with pytest.raises(UserError, match=r"line 3: .* spans other rows"):
        read_rows(tmp_path / "a.csv", 'a,b\n"ja, takk",1\nto,"åpen\ntre,3\nfire,17"\n')


@pytest.mark.parametrize("cell", ["Hei\nJa, takk", "Priser\nMelk 21,90\nBrød 35,50"])
def test_a_quoted_cell_may_have_commas_and_line_breaks(tmp_path, cell):
    assert read_rows(tmp_path / "a.csv", f'a,b\n"x, y",z\nen,"{cell}"\n') == [["x, y", "z"], ["en", cell]]


def test_concatenated_files_with_byte_order_marks(tmp_path):
    assert read_rows(tmp_path / "a.csv", FRAME.to_csv(index=False).encode("utf-8-sig") * 2) == ROWS * 2


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [(0.125, "0%", "13%"), (0.125, r"0.0\ %", "12.5 %"), (150, "0000", "0150"), (1234.567, "#,##0.00", "1234.567")],
)
def test_number_formats(tmp_path, value, code, expected):
    path = write_workbook(tmp_path / "a.xlsx", [[], [None, "a", "b"], [None, 3, value]], {"C3": code})
    assert read_rows(path) == [["3", expected]]


@pytest.mark.parametrize(
    ("value", "code", "message"), [("#DIV/0!", "General", "error #DIV/0!"), (40, '0 "kg"', "format 0 kg")]
)
def test_an_unreadable_cell_is_an_error_only_in_a_used_column(tmp_path, value, code, message):
    path = write_workbook(tmp_path / "a.xlsx", [["a", "b"], ["x", value]], {"B2": code})
    assert read_rows(path, names="a") == [["x"]]
    with pytest.raises(UserError, match=f"line 2: b .*{message}"):
        read_rows(path)


def test_merged_cells_apply_to_every_row(tmp_path):
    rows = [["Tittel"], ["a", "b"], ["felles", "en"], [None, "to"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, merged=["A1:B1", "A3:A4"])
    assert read_rows(path) == [["felles", "en"], ["felles", "to"]]


def test_a_shared_string_counts_against_the_limit_once_per_cell(tmp_path, monkeypatch):
    # openpyxl writes strings inline, so numeric cells are rewritten as indexes of a shared string.
    template = write_workbook(tmp_path / "template.xlsx", [["a", "b"], *[[0, "y"]] * 100])
    path = tmp_path / "a.xlsx"
    with zipfile.ZipFile(template) as source, zipfile.ZipFile(path, "w") as archive:
        for name in set(source.namelist()) - {"xl/sharedStrings.xml"}:
            archive.writestr(name, source.read(name).replace(b't="n"', b't="s"'))
        archive.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 1000}</t></si></sst>")
    assert read_rows(path) == [["x" * 1000, "y"]] * 100
    monkeypatch.setattr(xlsx, "MAX_TEXT_BYTES", 50_000)
    with pytest.raises(UserError, match="over 50,000 bytes of text"):
        read_rows(path)
    monkeypatch.setattr(xlsx, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(UserError, match="over 1,000 bytes unpacked"):
        read_rows(path)


def format_ods_cell(text, attributes='office:value-type="string"'):
    return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"


def write_ods(path, *rows, repeat_count=1):
    """The header is in B3 and C3. Each row is repeated `repeat_count` times."""
    namespaces = [
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    ]
    namespaces.append('xmlns:calcext="urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"')
    counted_rows = [(2, ""), (1, format_ods_cell("a") + format_ods_cell("b")), *((repeat_count, row) for row in rows)]
    body = "".join(
        f'<table:table-row table:number-rows-repeated="{count}"><table:table-cell/>{row}</table:table-row>'
        for count, row in counted_rows
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(namespaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="Ark">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


def test_ods_number_formats_and_merged_cells(tmp_path):
    path = write_ods(
        tmp_path / "a.ods",
        format_ods_cell("felles", 'office:value-type="string" table:number-rows-spanned="2"')
        + format_ods_cell("50 %", 'office:value-type="percentage" office:value="0.5"'),
        "<table:covered-table-cell/>" + format_ods_cell("007", 'office:value-type="float" office:value="7"'),
        format_ods_cell("x") + format_ods_cell("1 234,57", 'office:value-type="float" office:value="1234.567"'),
    )
    assert read_rows(path) == [["felles", "50 %"], ["felles", "007"], ["x", "1234.567"]]


@pytest.mark.parametrize(
    ("text", "attributes"),
    [
        ("#DIV/0!", 'office:value-type="string" office:string-value="" calcext:value-type="error"'),
        ("kr 40", 'office:value-type="currency" office:value="40"'),
    ],
)
def test_an_unreadable_ods_cell_is_an_error_only_in_a_used_column(tmp_path, text, attributes):
    path = write_ods(tmp_path / "a.ods", format_ods_cell("x") + format_ods_cell(text, attributes), repeat_count=2)
    assert read_rows(path, names="a") == [["x"]] * 2
    with pytest.raises(UserError, match=f"line 4: b .*{text}"):
        read_rows(path)


def test_a_repeated_ods_cell_counts_against_the_limit_each_time(tmp_path):
    with pytest.raises(UserError, match="500,000,000 bytes of text"):
        read_rows(write_ods(tmp_path / "a.ods", format_ods_cell("x" * 1000), repeat_count=600_000))
