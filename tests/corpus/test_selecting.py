import random
import unicodedata
from pathlib import Path

import pytest

from norglm.corpus import deduplication, filtering
from tests import support
from tests.corpus.support import (
    make_article,
    make_articles,
    read_corpus_files,
    read_dropped_samples,
    read_manifest,
    read_retained_documents,
    read_test_data,
    write_jsonl,
)


def test_duplicates_are_dropped_and_merely_similar_texts_are_kept(run_prepare):
    long_text = make_article(1, 30)
    tables = [
        "Tallene er "
        + " ".join(f"{name} {random.Random(seed + name).randrange(999)}" for name in make_article(2).split())
        for seed in "ab"
    ]
    texts = {
        "first": long_text,
        "nfd": unicodedata.normalize("NFD", long_text) + " ",
        "uppercase": long_text.upper().replace(".", "!"),
        "edited": f"Oppdatert i dag. {long_text}",
        "half": f"{long_text[: len(long_text) // 2]} {make_article(3, 15)}",
        "får": "Han sier at får er best",
        "far": "Han sier at far er best",
        "table-a": tables[0],
        "table-b": tables[1],
        "smile": "😀",
        "frown": "🙁",
    }
    write_jsonl("a.jsonl", [{"id": name, "text": text} for name, text in texts.items()])
    overrides = ["input=a.jsonl", "profile=none", "languages=null"]
    run_prepare(*overrides)
    assert texts.keys() - read_retained_documents().keys() == {"nfd", "uppercase", "edited"}
    assert read_manifest().documents.dropped == {"exact_duplicate": 1, "near_duplicate": 2}
    assert read_dropped_samples("near_duplicate")[0]["note"] == f"of first in {Path('a.jsonl').absolute()}, line 1"
    run_prepare(*overrides, "dedup=exact")
    assert texts.keys() - read_retained_documents().keys() == {"nfd"}


@pytest.mark.parametrize(
    ("overrides", "expected_source"),
    [([], "a"), (["sources.a.profile=web"], "b"), (["sources.b.profile=web", "sources.b.priority=1"], "b")],
)
def test_the_preferred_source_keeps_its_duplicate(run_prepare, overrides, expected_source):
    for name in "ab":
        write_jsonl(f"{name}.jsonl", [{"id": n, "text": f"{make_article(n, 30)} Fra {name * n}."} for n in range(3)])
    run_prepare("sources.a.input=a.jsonl", "sources.b.input=b.jsonl", *overrides)
    assert read_retained_documents(column="source") == dict.fromkeys("012", expected_source)
    assert read_manifest().documents.dropped == {"exact_duplicate": 1, "near_duplicate": 2}


def test_external_sorting_matches_in_memory_sorting(run_prepare, monkeypatch):
    seeds = [random.Random(index).choice([0, index % 150]) for index in range(900)]
    for file_index in range(3):
        write_jsonl(
            f"duplicates/{file_index}.jsonl",
            [
                {"id": index, "text": make_article(seeds[index])}
                for index in range(300 * file_index, 300 * file_index + 300)
            ],
        )
    monkeypatch.setattr(filtering, "_MAX_BATCH_DOCUMENTS", 70)
    run_prepare("input=duplicates", "out=in-memory")
    monkeypatch.setattr(deduplication, "_MAX_PAIRS_IN_MEMORY", 40)
    run_prepare("input=duplicates")
    assert sorted(map(int, read_retained_documents())) == sorted(seeds.index(seed) for seed in set(seeds))
    assert read_corpus_files("data") == read_corpus_files("in-memory")


def test_any_benchmark_field_contaminates_regardless_of_case_and_punctuation(run_prepare):
    words = [make_article(seed).replace(".", "").split() for seed in range(5)]
    question = " ".join(words[1][5:14]).upper() + "?"
    twelve_words = " ".join(words[2][5:17])
    item = {"context": "Først dette, " + " , ".join(words[0][20:33]), "qas": [{"question": question}], "label": 1}
    write_jsonl("tasks/a.jsonl", [item, {"context": f"Bare tolv: {twelve_words} slutt"}])
    Path("tasks/b.csv").write_text(f"answer;answer\n{make_article(3)};ja\n")
    run_prepare("decontaminate.against=tasks")
    matched_files = {sample["id"]: Path(sample["note"]).name for sample in read_dropped_samples("contaminated")}
    assert matched_files == {"a0": "a.jsonl", "a1": "a.jsonl", "a3": "b.csv"}
    assert [Path(path).name for path in read_manifest().decontaminated_against] == ["a.jsonl", "b.csv"]


def test_an_invalid_or_empty_benchmark_is_rejected(run_prepare):
    write_jsonl("a.jsonl", [*make_articles(0, 2), "a string"])
    assert "a.jsonl, line 3 is an invalid record" in run_prepare("decontaminate.against=a.jsonl", expected_status=2).err
    write_jsonl("a.jsonl", [{"label": "ja"}])
    assert "has no text of 8 words" in run_prepare("decontaminate.against=a.jsonl", expected_status=2).err
    assert not Path("data/documents").exists()


def test_norquad_passages_are_dropped_and_reviews_are_kept(run_prepare, reviews):
    corpus_directory = support.TEST_DATA / "corpus"
    tasks_directory = support.TEST_DATA / "tasks"
    inputs = f"input=['{corpus_directory}/norquad-*', {corpus_directory}/norec-train-00.jsonl.gz]"
    run_prepare(
        inputs,
        f"decontaminate.against={tasks_directory}/norquad-validation.jsonl.gz",
        "profile=none",
        "--until",
        "filter",
    )
    contexts = {record["context"].strip() for record in read_test_data("tasks/norquad-validation.jsonl.gz")}
    passages = read_test_data("corpus/norquad-news.jsonl.gz") + read_test_data("corpus/norquad-wikipedia.jsonl.gz")
    contaminated_ids = {record["id"] for record in passages if record["text"].strip() in contexts}
    retained_ids = read_retained_documents().keys()
    assert len(contaminated_ids) > 100 and not contaminated_ids & retained_ids
    assert len({record["id"] for record in passages} & retained_ids) > 0.9 * (len(passages) - len(contaminated_ids))
    assert sum(name.startswith("norec") for name in retained_ids) > 3690
