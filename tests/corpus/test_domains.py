"""Document URLs and `exclude_domains`."""

from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest

from norglm.corpus.excluded_domains import load_excluded_domains
from norglm.corpus.urls import extract_domain, sanitize_url
from norglm.errors import UserError
from norglm.io.schemas import DomainCounts
from tests.corpus.support import (
    make_article,
    read_dropped_samples,
    read_manifest,
    read_retained_documents,
    write_jsonl,
)
from tests.fixtures import released

DOMAINS = {"avis.example", "blåbær.example"}


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("HTTPS://WWW.Avis.Example:8443/a", "avis.example"),
        ("http://sport.avis.example./?q=1", "avis.example"),
        ("avis.example:80/a", "avis.example"),
        ("//avis.example", "avis.example"),
        ("https://kari:a/b@avis.example/", "avis.example"),
        ("https://avis.example/@kari", "avis.example"),
        ("https://a_b.XN--BLBR-ROAH.example", "blåbær.example"),
        ("https://BLA\u030aBÆR\u3002example", "blåbær.example"),
        ("https://bl%C3%A5b%C3%A6r.example", "blåbær.example"),
        ("https://lokalavis.example", None),
        ("https://avis.example.test", None),
        ("https://avis.example@other.example/avis.example", None),
        ("https://[::1]:80/", None),
        ("https://xn--\ud800.example", None),
        ("ukjent", None),
        (7, None),
    ],
)
def test_a_url_matches_its_domain_and_parents(url, expected):
    assert load_excluded_domains(sorted(DOMAINS)).find_match(extract_domain(sanitize_url(url))) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.txt", "# Reservert\r\n\r\n*.Avis.example  # 2026\r\nblåbær.example\r\n".encode("utf-16")),
        ("list.txt", "Domener:\n- www.avis.example\n- https://blåbær.example:443/\n".encode("cp1252")),
        ("hosts", b"0.0.0.0 avis.example\n! Comment\n||xn--blbr-roah.example^"),
        ("list.json", '["avis.example", "blåbær.example"]'.encode("utf-8-sig")),
        ("list.csv", "avis.example\nblåbær.example\n".encode()),
        ("list.csv", "Liste;;\nDato;Domene;Kontakt\n1.2.2026;avis.example;a@b.example\n;blåbær.example;\n".encode()),
        ("list.xlsx", None),
    ],
)
def test_a_file_of_domains_is_read(tmp_path, name, content):
    if content:
        (tmp_path / name).write_bytes(content)
    else:
        workbook = openpyxl.Workbook()
        for row in [("Count", "Domain"), *enumerate(DOMAINS)]:
            workbook.active.append(row)
        workbook.save(tmp_path / name)
    assert load_excluded_domains([str(tmp_path / name)]).domains == DOMAINS


def test_an_entry_that_is_no_domain_is_rejected(tmp_path):
    (tmp_path / "list.txt").write_text("avis.example\nLokalavisa\n")
    errors = {
        str(tmp_path / "list.txt"): "line 2: 'Lokalavisa' is not a domain",
        "missing.txt": "matches no file",
        "lists/missing": "is not a domain",
        "kari:secret@avis.example": "REDACTED@avis.example' is not a domain",
    }
    for entry, expected in errors.items():
        with pytest.raises(UserError, match=expected):
            load_excluded_domains([entry])
    assert load_excluded_domains(["*.test"]).find_match("avis.test") == "test"


def test_prepare_stores_urls_and_excludes_domains(run_prepare):
    assert "needs each document's URL" in run_prepare("exclude_domains=avis.example", expected_status=2).err

    urls = ["https://sport.avis.example/1", "https://kari:secret@Blogg.example/2?token=secret", None]
    records = [{"id": f"w{index}", "text": make_article(500 + index), "URL": urls[index % 3]} for index in range(30)]
    records.append({"id": urls[1], "text": records[0]["text"], "URL": "www.kopi.example"})
    write_jsonl("web.jsonl", records)
    headers = {"warc-record-id": "o1", "warc-target-uri": "http://xn--blbr-roah.example/"}
    write_jsonl("oscar.jsonl", [{"content": make_article(600), "warc_headers": headers}])
    Path("list.txt").write_text("avis.example\n")
    arguments = ["input=[web.jsonl, oscar.jsonl, raw/news-0.jsonl]", "profile=none", "exclude_domains=list.txt"]
    assert "cannot apply to 1 of the files of news-0" in run_prepare(*arguments).err

    manifest = read_manifest()
    assert manifest.documents.dropped == {"excluded_domain": 10}
    assert manifest.domains == {
        "web": DomainCounts(documents=11, most_frequent={"blogg.example": 10, "kopi.example": 1}),
        "oscar": DomainCounts(documents=1, most_frequent={"blåbær.example": 1}),
    }
    stored_urls = read_retained_documents(column="url")
    assert stored_urls["w1"] == "https://REDACTED@Blogg.example/2?token=REDACTED"
    assert (stored_urls["w2"], stored_urls["web/web:31"]) == (None, "//www.kopi.example")
    assert {(sample["note"], sample["text"]) for sample in read_dropped_samples("excluded_domain")} == {
        ("avis.example", "")
    }
    for path in filter(Path.is_file, Path("data").rglob("*")):
        content = str(pq.read_table(path).to_pylist()).encode() if path.suffix == ".parquet" else path.read_bytes()
        assert b"secret" not in content, path

    Path("list.txt").write_text("blåbær.example\n")
    run_prepare(*arguments)
    assert read_manifest().documents.dropped == {"excluded_domain": 1, "exact_duplicate": 1}


def test_a_released_corpus_is_updated_from_candidates_without_urls(tmp_path, monkeypatch):
    from norglm import api

    released.extract_archive(tmp_path)
    monkeypatch.chdir(tmp_path)
    candidates_path = next(Path("corpus/steps/filter").glob("*/*.parquet"))
    document_count = read_manifest("corpus").documents.kept
    api.prepare("corpus/recipe.yaml", "seed=5", "workers=1", out="corpus")
    assert "url" not in pq.read_schema(candidates_path).names
    assert list(read_retained_documents("corpus", "url").values()) == [None] * document_count
