"""The quality rules, and their thresholds for each language and profile."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from norglm.corpus.text.language_codes import DEFAULT_LANGUAGES

Profile = Literal["news", "library", "web", "social", "none", "code"]
"""In order of preference: deduplication keeps the duplicate with the earliest profile."""

Thresholds = Mapping[str, float | None]


class QualityRule(NamedTuple):
    signal: str
    is_minimum: bool = False
    """Whether the threshold is a lower bound on the signal, and not an upper bound."""


TOP_NGRAM_SIGNALS = [f"top_{n}gram" for n in range(2, 5)]
REPEATED_NGRAM_SIGNALS = [f"repeated_{n}grams" for n in range(5, 11)]
_NGRAM_RULES = TOP_NGRAM_SIGNALS + REPEATED_NGRAM_SIGNALS

# Keyed by drop reason, in the order in which the rules are applied.
PROSE_RULES = {
    "too_short": QualityRule("words", is_minimum=True),
    "too_long": QualityRule("words"),
    "repeated_lines": QualityRule("repeated_lines"),
    "repeated_line_characters": QualityRule("repeated_line_characters"),
    **{name: QualityRule(name) for name in _NGRAM_RULES},
    "unpunctuated_lines": QualityRule("punctuated_lines", is_minimum=True),
    "many_newlines": QualityRule("newlines"),
    "bullet_lines": QualityRule("bullet_lines"),
    "ellipsis_lines": QualityRule("ellipsis_lines"),
    "many_hashes": QualityRule("hashes"),
    "many_ellipses": QualityRule("ellipses"),
    "short_words": QualityRule("word_length", is_minimum=True),
    "long_words": QualityRule("word_length"),
    "few_letters": QualityRule("alphabetic", is_minimum=True),
    "few_stop_words": QualityRule("stop_words", is_minimum=True),
}
CODE_RULES = {
    "generated": QualityRule("generated"),
    "long_line": QualityRule("max_line_length"),
    "long_mean_line": QualityRule("mean_line_length"),
    "few_alphanumerics": QualityRule("alphanumeric", is_minimum=True),
}
RULES = PROSE_RULES | CODE_RULES

# The line and character limits are those of The Stack's basic filter.
_CODE_THRESHOLDS: dict[str, float | None] = {
    "generated": 0,
    "long_line": 1000,
    "long_mean_line": 100,
    "few_alphanumerics": 0.25,
}

STOP_WORDS = {
    "nb": "og i er det som på en til av å for med at har ikke de den om et var fra han jeg ble",
    "nn": "og i er det som på ein til av å for med at har ikkje dei den om eit var frå han eg vart",
    "da": "og i er det som på en til af at for med der har ikke de den om et var fra han jeg blev",
    "sv": "och i är det som på en till av att för med har inte de den om ett var från han jag",
    "de": "und in ist das die der den dem ein eine zu von mit für auf nicht im sich es ich",
    "en": "and in is the that a to of for with on it have has not be was are this i",
    "se": "ja lea leat ahte go dat dan ii mii son lei ledje maid muhto de ge mun dál nu das",
    "is": "og í á að sem er var til við en af um hann með ekki það fyrir ég því frá hún",
    "fo": "og í á at sum er var til við men av um hann ein ikki tað fyri eg so frá hon",
}

CHARACTERS_PER_WORD = dict.fromkeys(["zh", "wuu", "yue", "ja"], 2) | dict.fromkeys(["th", "lo", "km", "my", "dz"], 4)
"""Approximate word lengths of the languages that have no spaces between words, from which words are counted."""

# English has the thresholds of Gopher and FineWeb, and the other languages have those of FineWeb-2.
_LANGUAGES = ("nb", "nn", "da", "sv", "de", "en", "se", "is", "fo")
_WEB_THRESHOLDS_BY_LANGUAGE: dict[str, tuple[float, ...]] = {
    "repeated_lines": (0.283, 0.281, 0.305, 0.292, 0.263, 0.3, 0.763, 0.292, 0.451),
    "top_2gram": (0.204, 0.899, 0.367, 0.242, 0.169, 0.2, 0.487, 0.21, 0.137),
    "top_3gram": (0.175, 0.705, 0.297, 0.195, 0.153, 0.18, 0.448, 0.183, 0.159),
    "top_4gram": (0.15, 0.375, 0.232, 0.174, 0.137, 0.16, 0.388, 0.163, 0.181),
    "repeated_5grams": (0.146, 0.16, 0.169, 0.156, 0.141, 0.15, 0.318, 0.157, 0.245),
    "repeated_6grams": (0.139, 0.149, 0.158, 0.147, 0.134, 0.14, 0.295, 0.15, 0.215),
    "repeated_7grams": (0.128, 0.135, 0.147, 0.136, 0.126, 0.13, 0.269, 0.143, 0.196),
    "repeated_8grams": (0.119, 0.125, 0.134, 0.125, 0.117, 0.12, 0.241, 0.126, 0.176),
    "repeated_9grams": (0.11, 0.114, 0.123, 0.116, 0.108, 0.11, 0.217, 0.114, 0.161),
    "repeated_10grams": (0.099, 0.102, 0.112, 0.105, 0.098, 0.1, 0.193, 0.104, 0.151),
    "unpunctuated_lines": (0.107, 0.125, 0.1, 0.2, 0, 0.12, 0, 0.095, 0.043),
    "many_newlines": (0.167, 0.195, 0.182, 0.135, 0.152, 0.3, 2, 0.25, 1),
    "short_words": (3, 3, 3, 3, 0, 3, 3, 2, 2),
    "long_words": (12, 11, 11, 12, 15, 10, 16, 13, 11),
    "few_letters": (0.783, 0.815, 0.798, 0.841, 0.774, 0.8, 0.791, 0.8, 0.739),
}
_COMMON_WEB_THRESHOLDS = {
    "too_short": 50,
    "too_long": 100_000,
    "repeated_line_characters": 0.1,
    "bullet_lines": 0.9,
    "ellipsis_lines": 0.3,
    "many_hashes": 0.1,
    "many_ellipses": 0.1,
    "few_stop_words": 2,
}
# Other languages have the English thresholds, but word lengths and sentence terminators vary with the script.
_OTHER_LANGUAGE_THRESHOLDS = {"unpunctuated_lines": None, "short_words": 2, "long_words": 20, "few_letters": 0.6}
# Without spaces, a token is a whole clause, so about every second token is punctuation.
_UNSPACED_SCRIPT_THRESHOLDS = {
    **dict.fromkeys(["short_words", "long_words", "many_newlines"]),
    "few_letters": 0.3,
}

# The thresholds that each profile relaxes. A language keeps its web threshold if that one is looser.
_PROFILE_THRESHOLDS: dict[Profile, Thresholds] = {
    "web": {},
    # News briefs are short, the body repeats the lead, quotes start with a dash, the byline has no full stop, and
    # sports results are mostly numbers.
    "news": {
        **dict.fromkeys(_NGRAM_RULES, 0.3),
        **dict.fromkeys(["too_long", "unpunctuated_lines", "bullet_lines"]),
        "too_short": 20,
        "repeated_line_characters": 0.2,
        "many_newlines": 0.25,
        "few_letters": 0.65,
    },
    # Books are long, scanned lines end in mid-sentence, and laws and reports repeat their phrases.
    "library": {
        **dict.fromkeys(_NGRAM_RULES, 0.4),
        **dict.fromkeys(["too_long", "unpunctuated_lines", "bullet_lines"]),
        "too_short": 20,
        "repeated_lines": 0.5,
        "repeated_line_characters": 0.3,
        "many_newlines": 0.4,
        "few_letters": 0.6,
    },
    # A post may be a few words with no full stop. The remaining rules detect spam.
    "social": {
        **dict.fromkeys(_NGRAM_RULES, 0.6),
        **dict.fromkeys(["unpunctuated_lines", "many_newlines", "bullet_lines", "ellipsis_lines", "many_ellipses"]),
        "too_short": 3,
        "repeated_lines": 0.5,
        "repeated_line_characters": 0.5,
        "many_hashes": 0.3,
        "short_words": 2,
        "long_words": 20,
        "few_letters": 0.4,
        "few_stop_words": None,
    },
    "none": dict.fromkeys(PROSE_RULES),
}


def resolve_thresholds(
    profile: Profile, language: str, overrides: Mapping[str, Thresholds], is_listed: bool
) -> dict[str, float]:
    """Return the thresholds of the enabled rules, in the order of `RULES`.

    `overrides` maps `all` or a language code to the recipe's thresholds, where None disables a rule. `is_listed` is
    whether the recipe's `languages` names `language`.
    """
    recipe_thresholds = {**overrides.get("all", {}), **overrides.get(language, {})}
    if profile == "code":
        return _select_enabled_rules(CODE_RULES, _CODE_THRESHOLDS | recipe_thresholds)
    # Stored corpora with languages=null have English thresholds for these languages, and must stay reproducible.
    uses_language_rules = is_listed or language in DEFAULT_LANGUAGES
    thresholds = _get_web_thresholds(language if uses_language_rules else "en")
    for rule, profile_threshold in _PROFILE_THRESHOLDS[profile].items():
        select_looser = min if RULES[rule].is_minimum else max
        web_threshold = thresholds[rule]
        if profile_threshold is None or web_threshold is None:
            thresholds[rule] = None
        else:
            thresholds[rule] = select_looser(profile_threshold, web_threshold)
    thresholds |= recipe_thresholds
    if not (uses_language_rules and language in STOP_WORDS):
        thresholds["few_stop_words"] = None
    return _select_enabled_rules(PROSE_RULES, thresholds)


def _get_web_thresholds(language: str) -> dict[str, float | None]:
    column = _LANGUAGES.index(language if language in _LANGUAGES else "en")
    thresholds: dict[str, float | None] = {**_COMMON_WEB_THRESHOLDS}
    thresholds |= {rule: values[column] for rule, values in _WEB_THRESHOLDS_BY_LANGUAGE.items()}
    if language not in _LANGUAGES:
        thresholds |= _OTHER_LANGUAGE_THRESHOLDS
    if language in CHARACTERS_PER_WORD:
        thresholds |= _UNSPACED_SCRIPT_THRESHOLDS
    return thresholds


def _select_enabled_rules(rules: Iterable[str], thresholds: Thresholds) -> dict[str, float]:
    return {rule: threshold for rule in rules if (threshold := thresholds[rule]) is not None}
