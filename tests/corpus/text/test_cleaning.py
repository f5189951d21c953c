import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from norglm.corpus.text import arrays
from norglm.corpus.text.cleaning import clean_texts


def clean_text(text, **options):
    first, result, last = clean_texts(arrays.to_string_array(["før", text, "etter"]), **options).to_pylist()
    assert (first, last) == ("før", "etter")
    return result


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("bla\u030abær", "blåbær"),
        ("a\u00ad\u030a", "å"),
        ("for\u00ad\nfatter", "forfatter"),
        ("en \r\nto\u2028tre\rfire", "en\nto\ntre\nfire"),
        ("\n en\n \n\n\nto \n", "en\n\nto"),
        ("e\x00n\ud800\x1b[31m", "en"),
        ("def f():\n    return   1", "def f():\n    return 1"),
        ("10\u00a0000 m², 👩\u200d🔬", "10 000 m², 👩\u200d🔬"),
        ("Tom &amp; Jerry p&aring; &#248;ya &amp;gt; fjellet", "Tom & Jerry på øya > fjellet"),
        ("Riktig blåbær, feil blÃ¥bÃ¦r &ndash; SÃ¥ klart", "Riktig blåbær, feil blåbær – Så klart"),
        ("\x93hei\x94 \x96 du", "“hei” – du"),
        ("a.no/?x=1&copy=2&nothing;", "a.no/?x=1&copy=2&nothing;"),
        ("«VI MÅ» – «PÅ…» og SÅ”, Ä–Ö, São, pâté", "«VI MÅ» – «PÅ…» og SÅ”, Ä–Ö, São, pâté"),
    ],
)
def test_characters_and_whitespace_are_normalized(raw, expected):
    assert clean_text(raw) == expected


@pytest.mark.parametrize("wrong_encoding", ["latin-1", "sloppy-windows-1252"])
@pytest.mark.parametrize(
    "text",
    ["Blåbærsyltetøy", "på", "Ærlig talt, Åse og Øyvind", "«ja» – han sa ”nei”", "Sámi čuovga ja ođđa", "größer än"],
)
def test_mojibake_is_repaired_next_to_correct_lines(text, wrong_encoding):
    import ftfy.bad_codecs  # noqa: F401

    assert clean_text(f"Ærlig\n{text.encode().decode(wrong_encoding)}\nså") == f"Ærlig\n{text}\nså"


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ('<p class="a>b">En <b>fet</b>e <a href=/x>lenke</a>.</p>\n<P>To<br/>tre</P>', "En fete lenke.\nTo\ntre"),
        ("a<script>\nif (x<y) f();\n</script><!-- c --><style>p {}</style>b", "ab"),
        ("<table><tr><td>1</td><td>2</td></tr></table>", "1 2"),
        ("&lt;p&gt;10<sup>3</sup> &lt;b&gt;m&lt;/b&gt;&lt;/p&gt;", "10^3 m"),
        ('Byen&lt;ref name="a" /&gt; er gammel.&lt;ref&gt;Kilde, s. 3&lt;/ref&gt; __NOTOC__', "Byen er gammel."),
        ('&lt;templatestyles src="a.css" /&gt;&lt;poem&gt;Vers&lt;/poem&gt;', "Vers"),
        ('En&lt;section begin="x" /&gt;to', "En\nto"),
        ("<noinclude>Tekst</noinclude><gallery mode=packed>\nFil:a.jpg\n</gallery>", "Tekst"),
        ("x <a og y> 3, <3, <email> og &lt;b&gt;", "x <a og y> 3, <3, <email> og <b>"),
    ],
)
def test_markup_is_removed(raw, expected):
    assert clean_text(raw, strip_markup=True) == expected


def test_hyphenated_line_breaks_are_joined():
    page = "for-\nfatteren på barne-\nog ungdomsskolen i Nord-\nNorge så og¬\nså en TV-\nserie om 1800-\ntallet -\nja"
    joined = "forfatteren på barne- og ungdomsskolen i Nord-Norge så også en TV-serie om 1800-tallet -\nja"
    assert (clean_text(page, dehyphenate=True), clean_text(page)) == (joined, page)


@given(st.text(st.characters() | st.sampled_from(" \t\r\n\u2028\xad\xa0\u030aa\ud800")))
def test_output_is_nfc_without_control_characters_or_trailing_spaces(text):
    result = clean_text(text)
    assert unicodedata.is_normalized("NFC", result)
    assert not [
        character for character in result if unicodedata.category(character) == "Cc" and character not in "\n\t"
    ]
    assert all(line == line.rstrip() for line in result.split("\n"))
    assert "\n\n\n" not in result
