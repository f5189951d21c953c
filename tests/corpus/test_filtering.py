from pathlib import Path

import pytest

from norglm.corpus.text import quality
from tests.corpus.support import (
    PARAGRAPHS,
    SPLITS,
    decode_split,
    join_treebank_sentences,
    make_article,
    make_articles,
    read_dropped_samples,
    read_manifest,
    read_retained_documents,
    read_test_data,
    write_jsonl,
)

WORDS = make_article(1, 30).replace(".", "").lower().split()


def format_lines(words_per_line, template):
    starts = range(0, len(WORDS), words_per_line)
    return "\n".join(template.format(" ".join(WORDS[start : start + words_per_line])) for start in starts)


TEXTS_BY_DROP_REASON = {
    "empty": " \x00",
    "language": PARAGRAPHS["is"] * 3,
    "too_short": make_article(1, 2),
    "repeated_lines": make_article(1) + "\nLes mer." * 5,
    "repeated_line_characters": "\n".join(make_article(index, 2) for index in (1, 2, 3, 4, 1)),
    "top_2gram": " ".join(f"{word} billige forsikringer" for word in WORDS[:40]) + ".",
    "repeated_5grams": f"{make_article(1)} {make_article(2, 4)} {make_article(2, 4)}",
    "unpunctuated_lines": format_lines(20, "{}"),
    "many_newlines": format_lines(4, "{}."),
    "bullet_lines": format_lines(20, "• {}."),
    "ellipsis_lines": format_lines(20, "{} ..."),
    "many_hashes": format_lines(5, "#{}").replace("\n", " ") + ".",
    "few_letters": " ".join(f"{word} {index}" for index, word in enumerate(WORDS)) + ".",
    "few_stop_words": " ".join(word for word in WORDS if word not in quality.STOP_WORDS["nb"].split()) + ".",
}


def test_each_dropped_document_has_its_reason_and_a_sample(run_prepare):
    write_jsonl(
        "web.jsonl",
        [*({"id": reason, "text": text} for reason, text in TEXTS_BY_DROP_REASON.items()), *make_articles(50, 52)],
    )
    stdout = run_prepare("input=web.jsonl", "profile=web").out
    reasons_by_id = {
        sample["id"]: reason for reason in read_manifest().documents.dropped for sample in read_dropped_samples(reason)
    }
    assert reasons_by_id == {reason: reason for reason in TEXTS_BY_DROP_REASON}
    assert read_dropped_samples("too_short") == [
        {
            "reason": "too_short",
            "note": "20, and the limit is 50",
            "source": "web",
            "file": str(Path("web.jsonl").absolute()),
            "line": 3,
            "id": "too_short",
            "lang": "nb",
            "text": TEXTS_BY_DROP_REASON["too_short"],
        }
    ]
    assert read_manifest().by_language["is"].dropped == {"language": 1}
    assert "1 too_short" in stdout


def test_thresholds_and_languages_are_set_by_source_and_language(run_prepare):
    for name in "ab":
        write_jsonl(
            f"{name}.jsonl", [{"id": f"{name}-{language}", "text": text} for language, text in PARAGRAPHS.items()]
        )
    sources = ["sources.a.input=a.jsonl", "sources.b.input=b.jsonl", "sources.b.languages=[se, nn]", "dedup=none"]
    run_prepare(*sources, "thresholds.nn.too_short=100")
    assert list(read_retained_documents()) == ["a-nb", "a-da", "a-sv", "a-de", "a-en", "a-se", "b-se"]
    assert all(name.endswith(language) for name, language in read_retained_documents(column="lang").items())
    run_prepare(*sources, "languages=null", "thresholds.all.too_short=null", "sources.b.thresholds.all.too_long=3")
    assert list(read_retained_documents()) == [f"a-{language}" for language in PARAGRAPHS]
    assert "such as too_short" in run_prepare(*sources, "thresholds.all.to_short=1", expected_status=2).err
    assert "Did you mean sources.NAME.profile?" in run_prepare(*sources, "sources.a.profil=web", expected_status=2).err


def test_read_equals_kept_plus_dropped_with_control_characters(run_prepare):
    starts = ["a\x00b\x1b", "lone \ud800surrogate", "line\u2028separator", "før <|endoftext|> etter"]
    records = [{"ID": "\ud800", "Text": f"{start} {make_article(index + 900)}"} for index, start in enumerate(starts)]
    write_jsonl("odd.jsonl", [*records, {"text": " \x00"}, {"text": None}, 3])
    run_prepare("input=[odd.jsonl, raw]", "max_bad_share=0.3")
    manifest = read_manifest()
    dropped = {"empty": 1, "invalid_json": 1, "no_text": 1}
    assert manifest.documents.model_dump() == {"read": 207, "kept": 204, "dropped": dropped}
    for breakdown in (manifest.by_source, manifest.by_language):
        assert all(counts.read == counts.kept + sum(counts.dropped.values()) for counts in breakdown.values())
        assert sum(counts.read for counts in breakdown.values()) == 207
    texts = [text for split in SPLITS for text in decode_split(split, pattern="odd/nb")]
    cleaned_starts = ["ab", "lone surrogate", "line\nseparator", "før <|endoftext|> etter"]
    assert sorted(texts) == sorted(f"{start} {make_article(index + 900)}" for index, start in enumerate(cleaned_starts))


def test_pii_is_masked_in_documents_and_in_dropped_samples(run_prepare):
    pii_sentence = "Skriv til ola@example.no eller ring 912 34 567."
    write_jsonl(
        "a.jsonl",
        [{"text": f"{pii_sentence} {make_article(n)}"} for n in (1, 2, 2)] + [{"text": pii_sentence}, pii_sentence],
    )
    run_prepare("input=a.jsonl", "max_bad_share=1")
    sample_texts = [
        sample["text"]
        for reason in ("too_short", "invalid_json", "exact_duplicate")
        for sample in read_dropped_samples(reason)
    ]
    assert all(
        "Skriv til <email> eller ring <phone>." in text for text in [*read_retained_documents().values(), *sample_texts]
    )
    run_prepare("input=a.jsonl", "max_bad_share=1", "mask=[]")
    assert all(pii_sentence in text for text in read_retained_documents().values())


def test_too_many_invalid_records_are_an_error_and_raising_the_limit_repeats_no_filtering(run_prepare):
    with Path("raw/news-1.jsonl").open("a") as file:
        file.write("{broken\n" * 2)
    run_prepare()
    assert [(Path(sample["file"]).name, sample["line"]) for sample in read_dropped_samples("invalid_json")][1] == (
        "news-1.jsonl",
        102,
    )
    with Path("raw/news-1.jsonl").open("a") as file:
        file.write("{broken\n")
    message = run_prepare(expected_status=2).err
    assert "3 of the 203 records of news are invalid" in message and "news-1.jsonl, line 101" in message
    assert not Path("data/manifest.json").exists()
    assert "filtering" not in run_prepare("max_bad_share=0.02").err


def test_an_empty_corpus_is_an_error_that_lists_the_main_reasons(run_prepare):
    write_jsonl("a.jsonl", [{"text": make_article(1, 1)}] * 3 + [{"text": PARAGRAPHS["fo"]}])
    assert (
        "None of the 4 documents was kept (3 too_short, 1 language)"
        in run_prepare("input=a.jsonl", expected_status=2).err
    )
    assert len(read_dropped_samples("too_short")) == 3
    run_prepare()


@pytest.mark.parametrize("profile", ["news", "web"])
@pytest.mark.parametrize(
    ("file_pattern", "review_count"), [("train-00", 3700), pytest.param("*", 22_200, marks=pytest.mark.full)]
)
def test_clean_reviews_are_kept_despite_trailing_spaces(run_prepare, reviews, profile, file_pattern, review_count):
    run_prepare(f"input={reviews.replace('*', file_pattern)}", f"profile={profile}", "--until", "filter")
    retained_fraction = len(read_retained_documents()) / review_count
    print(f"{profile}: {retained_fraction:.1%} of {review_count:,} reviews")
    assert 0.93 <= retained_fraction <= 1


def test_clean_text_is_kept_in_supported_languages_only(run_prepare, reviews):
    documents = {language: join_treebank_sentences(language, 1000, "\n") for language in PARAGRAPHS}
    write_jsonl(
        "ud.jsonl",
        [
            {"id": f"{language}{n}", "text": text}
            for language, texts in documents.items()
            for n, text in enumerate(texts)
        ],
    )
    # The English treebank contains e-mails with tables and signatures, which the web rules are meant to drop.
    for profile, min_fraction, min_english_fraction in (("news", 0.98, 0.93), ("web", 0.85, 0.65)):
        run_prepare("input=ud.jsonl", f"profile={profile}", "--until", "filter")
        retained_languages = [
            name[:2] for name, language in read_retained_documents(column="lang").items() if name.startswith(language)
        ]
        retained_fractions = {
            language: retained_languages.count(language) / len(texts) for language, texts in documents.items()
        }
        print(profile, {language: f"{fraction:.0%}" for language, fraction in retained_fractions.items()})
        assert (retained_fractions.pop("is"), retained_fractions.pop("fo"), len(retained_languages)) == (
            0,
            0,
            len(read_retained_documents()),
        )
        assert retained_fractions.pop("en") >= min_english_fraction
        assert min(retained_fractions.values()) >= min_fraction


@pytest.mark.parametrize("language", ["is", "fo", "se"])
def test_clean_text_is_kept_in_a_listed_language(run_prepare, reviews, language):
    passages = join_treebank_sentences(language, 1000, "\n")
    write_jsonl("ud.jsonl", [{"text": text} for text in passages])
    retained_fractions = {}
    for profile in ("news", "web"):
        run_prepare("input=ud.jsonl", f"languages={language}", f"profile={profile}", "--until", "filter")
        retained_fractions[profile] = len(read_retained_documents()) / len(passages)
    print(language, {profile: f"{fraction:.0%}" for profile, fraction in retained_fractions.items()})
    assert retained_fractions["news"] >= 0.98 and retained_fractions["web"] >= 0.9


def test_other_languages_and_scripts_have_suitable_rules_only_if_listed(run_prepare):
    texts = {
        "fi": "En tiedä, miksi hän jäi kotiin, mutta muut tulevat varmaan myöhemmin illalla. Ennen viikonloppua on "
        "paljon tekemistä, ja osa meistä on jo alkanut siivota pihaa.",
        "hi": "मुझे नहीं पता कि वह घर पर क्यों रही, लेकिन बाकी लोग शायद शाम को देर से आएँगे। सप्ताहांत से पहले बहुत काम है।",
        "zh": "我不知道她为什么留在家里，但是其他人今天晚上应该会晚一点来。周末之前还有很多事情要做。",
        "th": "ฉันไม่รู้ว่าทำไมเธอถึงอยู่บ้าน แต่คนอื่นคงจะมาในตอนเย็น ก่อนวันหยุดยังมีงานต้องทำอีกมาก",
    }
    spam = [{"text": "今天晚上很冷。"}, {"text": "点击这里购买我们的产品，" * 30}]
    write_jsonl("a.jsonl", [*({"id": language, "text": text} for language, text in texts.items()), *spam])
    run_prepare("input=a.jsonl", "languages=fi,hi,zh,th", "--until", "filter")
    assert read_retained_documents(column="lang") == {language: language for language in texts}
    assert {path.stem for path in Path("data/dropped").iterdir()} == {"too_short", "top_2gram"}
    run_prepare("input=a.jsonl", "languages=null", "--until", "filter")  # Stored corpora depend on this result.
    assert list(read_retained_documents()) == ["fi", "hi"]


@pytest.mark.parametrize(
    ("override", "expected_hint"),
    [
        ("languages=nb,isl", "zh, zu), but is 'isl'"),
        ("languages=[no]", "Norwegian is nb and nn"),
        ("languages=code", "set profile=code"),
        ("thresholds.xx.too_short=1", "thresholds.xx should be a language code"),
    ],
)
def test_an_unknown_language_is_rejected(run_prepare, override, expected_hint):
    assert expected_hint in run_prepare(override, expected_status=2).err


def test_short_posts_need_the_social_profile(run_prepare, reviews):
    posts = join_treebank_sentences("nb", 100) + [
        record["text"] for record in read_test_data("sentences/ud-en.jsonl.gz") if len(record["text"]) > 30
    ]
    write_jsonl("posts.jsonl", [{"text": text} for text in posts])
    run_prepare("input=posts.jsonl", "profile=web", "--until", "filter")
    assert len(read_retained_documents()) < 0.3 * len(posts)
    run_prepare("input=posts.jsonl", "profile=social", "--until", "filter")
    assert len(read_retained_documents()) > 0.93 * len(posts)
