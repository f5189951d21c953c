"""Runs `norglm prepare` on synthetic records in each publisher's documented format."""

import gzip
import json
import lzma
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.corpus.support import make_article, read_dropped_samples, read_manifest, read_retained_documents, write_jsonl
from tests.io.support import compress_long_window_zstd


def write_records(name, records):
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), name)
    else:
        compressors = {".gz": gzip.compress, ".xz": lzma.compress, ".zst": compress_long_window_zstd}
        Path(name).write_bytes(compressors[Path(name).suffix](lines))


def make_oscar_record(index, **metadata):
    headers = {"warc-record-id": f"<urn:{index}>", "warc-target-uri": "https://example.no"}
    return {
        "content": make_article(index),
        "warc_headers": headers,
        "metadata": {"identification": {"label": "no"}} | metadata,
    }


def make_ncc_record(index, doc_type="books", year=1950):
    return {
        "id": f"n{index}",
        "doc_type": doc_type,
        "publish_year": year,
        "lang_fasttext": "no",
        "text": make_article(index),
    }


def make_tweet(index, **fields):
    return {
        "id": str(index),
        "text": make_article(index, 1),
        "lang": "no",
        "edit_history_tweet_ids": [str(index)],
    } | fields


FORMAT_EXAMPLES = {
    "mc4": (
        "c4-no.tfrecord-00000-of-01024.json.gz",
        lambda n: {"text": make_article(n), "timestamp": "2019", "url": "a.no"},
    ),
    "oscar": ("no_meta_part_1.jsonl.zst", lambda n: make_oscar_record(n, quality_warnings=None)),
    "ncc": ("train-shard-0001.json.gz", make_ncc_record),
    "hplt": (
        "1.jsonl.zst",
        lambda n: {"id": n, "u": "a.no", "lang": ["nob_Latn"], "prob": [1.0], "text": make_article(n)},
    ),
    "fineweb2": (
        "000.parquet",
        lambda n: {"id": f"{n}", "text": make_article(n), "url": "a.no", "language_score": 0.9},
    ),
    "reddit": ("RC_2020-01.zst", lambda n: {"id": f"c{n}", "body": make_article(n), "subreddit": "norge"}),
    "twitter": ("tweets.jsonl.xz", lambda n: make_tweet(n, text=make_article(n))),
}


@pytest.mark.parametrize("name", FORMAT_EXAMPLES)
def test_the_format_is_detected(run_prepare, name):
    file_name, make_record = FORMAT_EXAMPLES[name]
    write_records(f"downloads/{file_name}", [make_record(index) for index in range(5)])
    run_prepare("input=downloads")
    assert [file.format for file in read_manifest().inputs] == [name]
    assert list(read_retained_documents().values()) == [make_article(index) for index in range(5)]


def test_the_paper_recipe_reads_every_source_and_records_the_licences(run_prepare):
    for offset, name in enumerate(FORMAT_EXAMPLES.keys() - {"hplt", "fineweb2"}):
        file_name, make_record = FORMAT_EXAMPLES[name]
        write_records(f"downloads/{name}/{file_name}", [make_record(10 * offset + index) for index in range(5)])
    write_jsonl("downloads/nlebench/test.jsonl", [{"article": make_article(0)}])
    assert "set sources.schibsted=null" in run_prepare(recipe="corpus-norglm", expected_status=2).err
    assert "removes nothing" in run_prepare("sources.shibsted=null", recipe="corpus-norglm", expected_status=2).err
    run_prepare("sources.schibsted=null", recipe="corpus-norglm")
    manifest = read_manifest()
    assert manifest.documents.model_dump() == {"read": 25, "kept": 24, "dropped": {"contaminated": 1}}
    assert list(manifest.licences) == list(manifest.by_source) == ["ncc", "oscar", "mc4", "reddit", "twitter"]
    assert manifest.licences["mc4"].startswith("ODC-BY")
    run_prepare("profile=none", recipe="data/recipe.yaml")
    assert read_manifest().made_from != manifest.made_from


def test_oscar_warnings_drop_a_document_in_both_versions(run_prepare):
    metadata_variants = [{"annotation": ["tiny"]}, {"quality_warnings": ["header"]}, {"categories": ["adult"]}]
    metadata_variants += [{"annotation": None}, {"categories": ["press"]}]
    write_jsonl(
        "oscar.jsonl", [make_oscar_record(index, **metadata) for index, metadata in enumerate(metadata_variants)]
    )
    assert "Reading oscar as oscar (profile web)" in run_prepare("input=oscar.jsonl", "text_field=content").err
    assert [sample["note"] for sample in read_dropped_samples("quality_warning")] == ["tiny", "header", "adult"]
    run_prepare("input=oscar.jsonl", "keep_warnings=[header, footer]")
    assert list(read_retained_documents()) == ["<urn:1>", "<urn:3>", "<urn:4>"]


def test_ncc_is_filtered_by_type_and_year_and_dehyphenated(run_prepare):
    scanned = make_ncc_record(0) | {"text": make_article(0) + " Hilsen for-\nfatteren."}
    other_records = [
        make_ncc_record(1, "maalfrid_nav", "2020"),
        make_ncc_record(2, "wikipedia"),
        make_ncc_record(3, year=1814),
        make_ncc_record(4, year=None),
    ]
    write_jsonl("ncc.jsonl", [scanned, *other_records])
    run_prepare("input=ncc.jsonl", "doc_types=[books, 'maalfrid_*']", "first_year=1900")
    assert read_retained_documents() == {"n0": make_article(0) + " Hilsen forfatteren.", "n1": make_article(1)}
    assert read_manifest().documents.dropped == {"doc_type": 1, "year": 2}
    assert "first_year is for format ncc" in run_prepare("first_year=1900", "out=other", expected_status=2).err


def test_reddit_drops_deleted_posts_and_other_subreddits(run_prepare):
    posts = [
        {"title": "Hvorfor regner det alltid i Bergen?", "selftext": ""},
        {"title": "Hjelp", "selftext": "Spør u/ola_n om dette &amp; si fra til meg etterpå"},
        {"title": "Dette ble fjernet av noen", "selftext": "[removed]"},
        {"body": "[deleted]"},
        {"body": "Dette hører ikke hjemme her", "subreddit": "pics"},
    ]
    write_jsonl("RS.jsonl", [{"id": index, "subreddit": "Norge"} | post for index, post in enumerate(posts)])
    run_prepare("input=RS.jsonl", "subreddits=norge")
    assert read_retained_documents() == {
        "0": posts[0]["title"],
        "1": "Hjelp\n\nSpør <handle> om dette & si fra til meg etterpå",
    }
    assert read_manifest().documents.dropped == {"deleted": 2, "subreddit": 1}


def test_twitter_pages_are_unpacked_and_retweets_are_dropped(run_prepare):
    page = [
        make_tweet(1, text="@ola se hvor fint det er her https://t.co/abc"),
        make_tweet(2, note_tweet={"text": make_article(2)}),
        make_tweet(3, referenced_tweets=[{"type": "retweeted", "id": "9"}]),
    ]
    pages = [{"data": page, "includes": {"tweets": [make_tweet(9)]}, "meta": {}}, {"meta": {"result_count": 0}}]
    write_jsonl("pages.jsonl", [*pages, {"data": make_tweet(4, referenced_tweets=[{"type": "quoted", "id": "9"}])}])
    run_prepare("input=pages.jsonl")
    assert read_retained_documents() == {
        "1": "<handle> se hvor fint det er her",
        "2": make_article(2),
        "4": make_article(4, 1),
    }
    assert read_manifest().documents.model_dump() == {"read": 4, "kept": 3, "dropped": {"retweet": 1}}


def test_a_recipe_can_set_the_format_or_the_text_field(run_prepare):
    Path("news.csv").write_text(f"Eksport\n\nID;Brødtekst\n7;<p>{make_article(1)}</p>\n8;{make_article(2)}\n")
    assert "Set text_field= to one of: ID, Brødtekst" in run_prepare("input=news.csv", expected_status=2).err
    write_jsonl("bare.jsonl", [{"id": 9, "text": "Nå har jeg endelig fått ferie"}])
    news_overrides = ["sources.news.input=news.csv", "sources.news.text_field=brødtekst"]
    run_prepare(*news_overrides, "sources.posts.input=bare.jsonl", "sources.posts.format=twitter")
    assert read_retained_documents() == {
        "7": make_article(1),
        "8": make_article(2),
        "9": "Nå har jeg endelig fått ferie",
    }


def test_a_category_pattern_that_matches_no_document_is_an_error(run_prepare):
    write_jsonl("ncc/a.jsonl", [make_ncc_record(0), make_ncc_record(1)])
    write_jsonl("ncc/b.jsonl", [make_ncc_record(2, "lovdata_cd"), make_ncc_record(3, "wikipedia")])
    assert (
        "doc_types: lovdta* matches no"
        in run_prepare("input=ncc", "doc_types=[books, 'lovdta*']", expected_status=2).err
    )
    assert [sample["note"] for sample in read_dropped_samples("doc_type")] == ["lovdata_cd", "wikipedia"]
    run_prepare("input=ncc", "doc_types=[books, 'lovdata*']")
    assert list(read_retained_documents()) == ["n0", "n1", "n2"]
    write_jsonl("RC.jsonl", [{"body": make_article(0), "subreddit": "norge"}])
    overrides = ["sources.posts.input=RC.jsonl", "sources.posts.subreddits=[r/Norge, olso]", "out=posts"]
    assert "sources.posts.subreddits: olso matches no" in run_prepare(*overrides, expected_status=2).err
