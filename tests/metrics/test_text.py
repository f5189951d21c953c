import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from sklearn.metrics import f1_score

from norglm.metrics import text
from norglm.metrics.scores import build_label_metrics

ASCII_TEXTS = st.lists(st.sampled_from("abcde"), min_size=1, max_size=80).map(" ".join)


def test_rouge_distinguishes_norwegian_letters():
    assert text.rouge1("får", "før") == text.rouge_l("får", "før") == 0
    assert text.rouge1("FA\N{COMBINING RING ABOVE}R!", "får") == 100


def test_rouge_and_distinct_match_worked_examples():
    assert text.rouge1("b a a c", "a b d") == pytest.approx(100 * 4 / 7)
    assert text.rouge_l("b a a c", "a b d") == pytest.approx(100 * 2 / 7)
    assert text.rouge1("", "a") == text.rouge_l("", "") == 0
    assert text.build_distinct_metric([[1, 2, 1, 2], [1, 2], [3]], 2).value == 50


def test_bleu_matches_sacrebleu():
    predictions = ["Det er en ny skole i Bodø.", "", "Ja", "Flommen tok brua i går kveld."]
    references = ["Det er en ny skole i Alta.", "Noe", "Ja, sa hun.", "Flommen tok brua i går."]
    expected = sacrebleu.corpus_bleu(predictions, [references]).score
    statistics = text.compute_bleu_statistics(predictions, [[reference] for reference in references])
    assert expected > 0
    assert text.compute_bleu(statistics.sum(0)) == pytest.approx(expected)


@given(ASCII_TEXTS, ASCII_TEXTS)
def test_rouge_matches_rouge_score_on_ascii_text(prediction, reference):
    expected = RougeScorer(["rouge1", "rougeL"]).score(reference, prediction)
    assert text.rouge1(prediction, reference) == pytest.approx(100 * expected["rouge1"].fmeasure)
    assert text.rouge_l(prediction, reference) == pytest.approx(100 * expected["rougeL"].fmeasure)


def test_macro_f1_matches_scikit_learn():
    references = list("aabbbcda")
    predictions = ["a", "b", "b", "", "e", "c", "c", "a"]
    records = [
        {"prediction": prediction, "reference": reference}
        for prediction, reference in zip(predictions, references, strict=True)
    ]
    metrics = build_label_metrics(records)
    expected = f1_score(references, predictions, labels=list("abcde"), average="macro")
    assert metrics["accuracy"].value == 50
    assert metrics["macro_f1"].value == pytest.approx(100 * expected)


def test_sentences_are_not_split_at_abbreviations_or_ordinals():
    expected = [
        "Mr. Smith kom kl. 14.30, dvs. sent.",
        "Det var bl.a. 17. mai hos H. Ibsen!",
        "«Hvorfor?» sa han.",
        "«Nei.»",
        "Ja",
    ]
    assert text.split_sentences(" ".join(expected)) == expected
    assert text.split_sentences("  ") == []
    assert text.split_sentences("hi ! i am mr. smith . 17. mai ?") == ["hi !", "i am mr. smith .", "17. mai ?"]
