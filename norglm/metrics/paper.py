"""ROUGE as the NorGLM paper computed it with PyPI's `rouge`: on sets of words, keeping case and punctuation."""

from norglm.metrics.text import compute_f1


def compute_paper_rouge(prediction: str, reference: str) -> tuple[float, float]:
    """Return ROUGE-1 and ROUGE-L, from 0 to 100."""
    prediction_sentences = _tokenize_sentences(prediction)
    reference_sentences = _tokenize_sentences(reference)
    prediction_words: set[str] = set().union(*prediction_sentences)
    reference_words: set[str] = set().union(*reference_sentences)
    subsequence_words: set[str] = set()
    for sentence in prediction_sentences:
        position_masks: dict[str, int] = {}
        for position, word in enumerate(sentence):
            position_masks[word] = position_masks.get(word, 0) | 1 << position
        for reference_sentence in reference_sentences:
            subsequence_words.update(_find_longest_common_subsequence(reference_sentence, sentence, position_masks))
    rouge1 = compute_f1(len(prediction_words & reference_words), len(prediction_words), len(reference_words))
    rouge_l = compute_f1(len(subsequence_words), len(prediction_words), len(reference_words))
    return rouge1, rouge_l


def _tokenize_sentences(text: str) -> list[list[str]]:
    return [sentence.split() or [""] for sentence in text.split(".") if sentence]


def _find_longest_common_subsequence(
    reference: list[str], prediction: list[str], position_masks: dict[str, int]
) -> list[str]:
    """Return a longest common subsequence in reverse order, breaking ties as `rouge` does.

    `position_masks` maps each word to the bit mask of its positions in `prediction`. Each row of the dynamic
    programming table is one integer, with a 0 bit where the row increases (Hyyrö, 2004).
    """
    table = []
    row = (1 << len(prediction)) - 1
    for word in reference:
        matches = row & position_masks.get(word, 0)
        row = (row + matches) | (row - matches)
        table.append(row)

    subsequence = []
    reference_index = len(reference) - 1
    prediction_index = len(prediction) - 1
    while reference_index >= 0 and prediction_index >= 0:
        if reference[reference_index] == prediction[prediction_index]:
            subsequence.append(reference[reference_index])
            reference_index -= 1
            prediction_index -= 1
        elif table[reference_index] >> prediction_index & 1:
            prediction_index -= 1
        else:
            reference_index -= 1
    return subsequence
