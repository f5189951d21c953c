"""Removes markup, repairs encoding errors, and normalizes Unicode and whitespace."""

import html.entities
import re
import unicodedata
from functools import partial

import pyarrow.compute as pc

from norglm.corpus.text.arrays import (
    Texts,
    apply_substitutions,
    map_matching,
    map_matching_lines,
    substitute_matching,
    transform_matching,
)

_BLOCK_TAGS = (
    "p|div|br|hr|h[1-6]|ul|ol|li|dl|dt|dd|table|tr|blockquote|pre|figure|figcaption|section|article|aside|title"
)
_OTHER_TAGS = (
    "a|abbr|b|i|u|s|em|strong|span|font|small|big|sub|sup|mark|cite|code|q|time|center|img|picture|source|video|audio|"
    "iframe|html|head|body|meta|link|main|header|footer|nav|thead|tbody|caption|td|th|form|input|button|label|o:p|wbr"
)
# Only known tag names and attributes with values match, so that `x <a and y> 3` and `<3` are preserved.
_ATTRIBUTES = (
    r"""(?:\s+(?:[\w:-]+\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>]+)|allowfullscreen|async|controls|hidden|itemscope))*\s*/?>"""
)
# MediaWiki's own tags, which WikiExtractor leaves in its output, escaped.
_WIKI_TEXT_TAGS = "poem|onlyinclude|includeonly|noinclude|nowiki|math|chem|ce|syntaxhighlight|templatestyles|references"
_WIKI_DATA_TAGS = "ref|gallery|timeline|imagemap|mapframe|maplink|graph|score|hiero|categorytree|inputbox|indicator"
_ESCAPED_MARKUP = (
    rf"&lt;/p&gt;|&lt;br ?/?&gt;|&lt;section (?:begin|end) ?=|&lt;/?(?:{_WIKI_TEXT_TAGS}|{_WIKI_DATA_TAGS})"
    r"(?: ?/?&gt;| \w+ ?=)"
)
_WIKI_SWITCH = "__(?:NOTOC|FORCETOC|TOC|NOEDITSECTION|NOINDEX|INDEX|DISAMBIG|INGENINNHOLDSFORTEGNELSE)__"
_WIKI_SUBSTITUTIONS = (
    (rf"<(?:{_WIKI_DATA_TAGS})\b[^<>]*/>", ""),
    *((rf"(?s)<{tag}(?:\s[^<>]*)?>.*?</{tag}>", "") for tag in _WIKI_DATA_TAGS.split("|")),
    (rf"</?(?:{_WIKI_TEXT_TAGS}|{_WIKI_DATA_TAGS}){_ATTRIBUTES}", ""),
)
_HTML_SUBSTITUTIONS = (
    # These are separate because a combined pattern would rescan to the end of the text for each unclosed element.
    (r"(?is)<script\b.*?</script>", ""),
    (r"(?is)<style\b.*?</style>", ""),
    (r"(?s)<!--.*?-->", ""),
    (r"(?i)<!doctype[^<>]*>|<!\[CDATA\[|\]\]>", ""),
    (r"(?i)(\d)<sup>", r"\1^"),
    (rf"(?i)(?:\s*</?(?:{_BLOCK_TAGS}){_ATTRIBUTES})+\s*", "\n"),
    (r"(?i)</t[dh]>", " "),
    (rf"(?i)</?(?:{_OTHER_TAGS}){_ATTRIBUTES}", ""),
)
# The semicolon is required: html.unescape would otherwise turn `&copy=1` in a URL into ©.
_ENTITY = "&(?:amp;)?(?:[a-zA-Z][a-zA-Z0-9]{1,30}|#[0-9]{1,7}|#[xX][0-9a-fA-F]{1,6});"

# UTF-8 that was decoded as Windows-1252 or Latin-1. Å and Ä end real words, so punctuation may follow them.
_CONTINUATION_BYTE = r"\x{80}-\x{bf}€‚ƒ„…†‡ˆ‰Š‹ŒŽ‘’“”•–—˜™š›œžŸ"
_MOJIBAKE = rf"[ÂÃ][{_CONTINUATION_BYTE}]|[ÄÅ][\x{{80}}-\x{{9f}}¡¦§½¾Š‹Œ‘]|[âðï][{_CONTINUATION_BYTE}]{{2}}"
_MOJIBAKE += r"|[\x{91}-\x{97}]"  # Windows-1252's quotes and dashes, decoded as Latin-1.
# ftfy skips these if the rest of the line is correct. In the supported languages they are always mojibake.
_MOJIBAKE_FIXES = {letter.encode().decode("cp1252"): letter for letter in "æøåÆØÅäöüÄÖÜéèá«»"}

_UNICODE_SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
# Zero-width joiners are excluded, because emoji and several scripts need them.
_INVISIBLE = "\x00-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff"
_LINE_BREAKS = "\r\v\f\x85\u2028\u2029"
_CHARACTER_SUBSTITUTIONS = (
    (f"\r\n|[{_LINE_BREAKS}]", "\n"),
    (f"\x1b\\[[0-9;]*m|\xad\n|[{_INVISIBLE}]", ""),  # ANSI colour codes, and line breaks at soft hyphens.
    (f"[{_UNICODE_SPACES}]", " "),
)
_POSSIBLY_NOT_NFC = r"[^\x{0}-\x{2ff}\x{2010}-\x{2027}€]"
_TAG_START = "<[a-zA-Z/!]"
_SPECIAL_CHARACTER = f"[{_LINE_BREAKS}{_INVISIBLE}{_UNICODE_SPACES}]"
_NEEDS_REPAIR = "|".join([_TAG_START, _WIKI_SWITCH, _ENTITY, _MOJIBAKE, _SPECIAL_CHARACTER, _POSSIBLY_NOT_NFC])

_LOWERCASE = "a-zß-öø-ÿčđŋšŧž"
_ALPHANUMERIC = r"0-9A-Za-zÀ-ÖØ-öø-ž"
_DEHYPHENATION_SUBSTITUTIONS = (
    ("\u2010\n", "-\n"),
    (r"-\n(og|eller|samt|och|und|oder|bzw\.|and|or|dahje)([ \n])", r"- \1\2"),  # barne- og ungdomsskole
    (r"( [eE])-\n", r"\1-"),  # e-post
    (r"([A-ZÆØÅ]{3})-\n([A-ZÆØÅ]{3})", r"\1\2"),
    (rf"([{_LOWERCASE}])-\n[ \t]*([{_LOWERCASE}])|¬\n[ \t]*", r"\1\2"),
    (rf"([{_ALPHANUMERIC}])-\n[ \t]*([{_ALPHANUMERIC}])", r"\1-\2"),  # Nord-Norge, TV-serie, 1800-tallet
)


def clean_texts(texts: Texts, *, strip_markup: bool = False, dehyphenate: bool = False) -> Texts:
    """Repair and normalize `texts`.

    `strip_markup` removes HTML and MediaWiki tags. `dehyphenate` joins the words that are hyphenated at a line break.
    """
    texts = transform_matching(texts, _NEEDS_REPAIR, partial(_repair_texts, strip_markup=strip_markup))
    texts = _normalize_whitespace(texts)
    return apply_substitutions(texts, _DEHYPHENATION_SUBSTITUTIONS) if dehyphenate else texts


def _repair_texts(texts: Texts, strip_markup: bool) -> Texts:
    if strip_markup:
        texts = map_matching(texts, _ESCAPED_MARKUP, _unescape_entities)  # Feeds escape entire articles.
        texts = substitute_matching(texts, f"</?(?:{_WIKI_TEXT_TAGS}|{_WIKI_DATA_TAGS})\\b", _WIKI_SUBSTITUTIONS)
        texts = substitute_matching(texts, _WIKI_SWITCH, [(_WIKI_SWITCH, "")])
        texts = substitute_matching(texts, _TAG_START, _HTML_SUBSTITUTIONS)
    texts = map_matching_lines(texts, _ENTITY, _unescape_entities)
    # This precedes the removal of control characters, because the second byte of a misdecoded Å is one.
    texts = map_matching_lines(texts, _MOJIBAKE, _fix_mojibake)
    texts = substitute_matching(texts, _SPECIAL_CHARACTER, _CHARACTER_SUBSTITUTIONS)
    # This follows their removal, because one may have separated a letter from its combining accent.
    return map_matching(texts, _POSSIBLY_NOT_NFC, partial(unicodedata.normalize, "NFC"))


def _unescape_entities(text: str) -> str:
    def decode_entity(match: re.Match[str]) -> str:
        is_escaped_twice = match[0].count(";") > 1
        entity = match[0].replace("&amp;", "&", 1) if is_escaped_twice else match[0]
        return html.unescape(entity) if entity[1] == "#" else html.entities.html5.get(entity[1:], match[0])

    return re.sub(_ENTITY, decode_entity, text)


def _fix_mojibake(line: str) -> str:
    import ftfy

    return re.sub("|".join(_MOJIBAKE_FIXES), lambda match: _MOJIBAKE_FIXES[match[0]], ftfy.fix_encoding(line))


def _normalize_whitespace(texts: Texts) -> Texts:
    """Remove trailing spaces, and collapse repeated spaces and blank lines. Indentation is preserved."""
    texts = pc.replace_substring(texts, " \n", "\n")  # The common case, without the cost of a regular expression.
    substitutions = (("[ \t]+\n", "\n"), ("\n\n\n+", "\n\n"), (r"(\S)  +", r"\1 "))
    return pc.utf8_trim_whitespace(substitute_matching(texts, "[ \t]\n|\n\n\n|\\S  ", substitutions))
