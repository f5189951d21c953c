import numpy as np
import py3langid
import pytest

from norglm.corpus.text import arrays, language
from norglm.corpus.text.language import identify_languages
from norglm.corpus.text.language_codes import LANGUAGE_CODES
from norglm.corpus.text.language_model import load_language_id_model
from tests.corpus.support import PARAGRAPHS, join_treebank_sentences, read_test_data

# In percent, slightly below the accuracies in docs/cleaning.md.
MIN_SENTENCE_ACCURACY = {"nb": 90, "nn": 82, "da": 94, "sv": 97, "de": 97, "en": 86, "se": 99, "is": 99, "fo": 94}


def predict_languages(texts, declared_languages=None):
    return identify_languages(arrays.to_string_array(texts), declared_languages).tolist()


def test_languages_are_identified_in_uppercase_and_despite_wrong_labels():
    texts = list(PARAGRAPHS.values())
    assert predict_languages(texts) == predict_languages([text.upper() for text in texts]) == list(PARAGRAPHS)
    assert predict_languages([PARAGRAPHS["sv"], PARAGRAPHS["nn"], PARAGRAPHS["is"]], ["nb"] * 3) == ["sv", "nn", "is"]
    assert predict_languages(["", "Je ne sais pas pourquoi elle est restée chez elle."]) == ["und", "fr"]


def test_the_declared_language_decides_a_short_text():
    assert predict_languages(["Det er en god dag"] * 2, ["no-NO", "DA"]) == ["nb", "da"]


def test_the_language_codes_are_those_of_the_model():
    assert sorted({*load_language_id_model()[2]} - {"und"}) == list(LANGUAGE_CODES)


def test_a_long_text_is_not_classified_by_its_start():
    assert predict_languages([PARAGRAPHS["en"] * 10 + PARAGRAPHS["nn"] * 100]) == ["nn"]


def test_predictions_match_py3langid_at_any_batch_position(monkeypatch):
    monkeypatch.setattr(language, "_COMMON_LANGUAGE_LOG_ODDS", 0)
    texts = [text[start : start + 25] for text in PARAGRAPHS.values() for start in range(0, 150, 5)]
    predictions = predict_languages(texts)
    assert predictions == [predict_languages([text])[0] for text in texts]
    expected = [{"no": "nb"}.get(code, code) for code, _ in map(py3langid.classify, texts)]
    assert np.mean(np.array(predictions) == expected) > 0.99


@pytest.mark.parametrize("code", MIN_SENTENCE_ACCURACY)
def test_accuracy_on_treebanks(reviews, code):
    passage_predictions = np.array(
        predict_languages([passage[:1000] for passage in join_treebank_sentences(code, 1000)])
    )
    sentence_predictions = np.array(
        predict_languages([record["text"] for record in read_test_data(f"sentences/ud-{code}.jsonl.gz")])
    )
    for unit, predictions in (("passages", passage_predictions), ("sentences", sentence_predictions)):
        print(f"{code}: {(predictions == code).mean():.1%} of {len(predictions):,} {unit}")
    assert (passage_predictions == code).mean() >= 0.99
    assert 100 * (sentence_predictions == code).mean() >= MIN_SENTENCE_ACCURACY[code]
