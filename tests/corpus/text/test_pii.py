from typing import get_args

import pytest

from norglm.corpus.text import arrays
from norglm.corpus.text.pii import PiiType, mask_pii
from tests.corpus.support import read_test_data


def mask_text(text, pii_types=None, **options):
    return mask_pii(arrays.to_string_array([text]), pii_types or get_args(PiiType), **options)[0].as_py()


# All are fictitious. The Norwegian identity numbers are synthetic test numbers, which have 80 added to the month.
PII_EXAMPLES = {
    "email": ["ola.nordmann+x@post.example.no", "bjørn@blåbær.example"],
    "handle": ["@ola_n", "@Bjørn92", "@ola.n", "@ola@snabelen.example", "/u/ola-n"],
    "ip": ["203.0.113.42", "10.0.0.1", "2001:db8::8a2e:370:7334"],
    "national_id": [
        "15878512550",
        "158785 12550",
        "15.87.85 12550",
        "900101-2385",
        "19900101-2385",
        "199001012385",
        "310290-1111",
    ],
    "account": [
        "1234.56.78903",
        "1234 56 78903",
        "12345678903",
        "NO93 8601 1117 947",
        "SE45 5000 0000 0583 9825 7466",
        "DK5000400440116243",
        "DE89-3704-0044-0532-0130-00",
        "GB82 WEST 1234 5698 7654 32",
    ],
    "phone": [
        *("+47 912 34 567", "+4722334455", "(+47) 22 33 44 55", "0047 91234567", "+46 70-123 45 67", "+49 30 1234567"),
        *("912 34 567", "91234567", "22 33 44 55", "070-123 45 67"),
    ],
}


@pytest.mark.parametrize("template", ["{}", "Bruk {}.", "Se ({}), takk", "a\n{}\nb", "Kontakt: {}, 5 dager i uken"])
@pytest.mark.parametrize(
    ("pii_type", "example"),
    [(pii_type, example) for pii_type, examples in PII_EXAMPLES.items() for example in examples],
)
def test_pii_is_masked(pii_type, example, template):
    assert mask_text(template.format(example)) == template.format(f"<{pii_type}>")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Tlf. 22334455", "Tlf. <phone>"),
        ("ring meg på 2233 4455!", "ring meg på <phone>!"),
        ("Mobil: 912 34 567 / 22 33 44 55", "Mobil: <phone> / <phone>"),
        ("91234567/41234567", "<phone>/<phone>"),
        ("Tlf: 91 234 567 eller 22334456, tlf 22.33.44.55", "Tlf: <phone> eller <phone>, tlf <phone>"),
        ("Kari/91234567 92345678,93456789", "Kari/<phone> <phone>,<phone>"),
        (
            "Vipps til 912 34 567 kr 100,- eller 1234.56.78903 kr. 250",
            "Vipps til <phone> kr 100,- eller <account> kr. 250",
        ),
        ("1,15878512550,fnr=158785 125 50 Kr. Hansen", "1,<national_id>,fnr=<national_id> Kr. Hansen"),
        ("RT@ola: o'brien@example.no, reddit.com/u/ola\\_n", "RT<handle>: <email>, reddit.com/<handle>"),
        ("Kontakt\nTelefon:\n23456789\nFaks\n23456780", "Kontakt\nTelefon:\n<phone>\nFaks\n<phone>"),
        ("Ring daglig leder Ola Hansen på 23456789.", "Ring daglig leder Ola Hansen på <phone>."),
        ("Kontakt: Ola Hansen, 23456789", "Kontakt: Ola Hansen, <phone>"),
        ("Ta kontakt med oss på 55 56 57 58", "Ta kontakt med oss på <phone>"),
        ("Du kan nå meg på 23456789 eller 23456780", "Du kan nå meg på <phone> eller <phone>"),
        ("Ta kontakt med Ola Hansen (23456789)", "Ta kontakt med Ola Hansen (<phone>)"),
        ("Telefonnummeret til Ola er 23456789", "Telefonnummeret til Ola er <phone>"),
        ("Nummeret mitt er 23456789", "Nummeret mitt er <phone>"),
        ("Rufen Sie uns an: 030 12345678", "Rufen Sie uns an: <phone>"),
        ("Call 212.555.0134", "Call <phone>"),
        ("Du kan ringje Åse på 57123456", "Du kan ringje Åse på <phone>"),
        ("Kontakt os på 33 34 35 36", "Kontakt os på <phone>"),
        ("Kontakta Sven på 0812345678", "Kontakta Sven på <phone>"),
        ("Rufen Sie uns an unter 030 1234567", "Rufen Sie uns an unter <phone>"),
        ("Call John at 555-123-4567", "Call John at <phone>"),
        ("Telefovdna: 78451234", "Telefovdna: <phone>"),
        ("CPR-nr. 0101901111, personnummer: 9001012385", "CPR-nr. <national_id>, personnummer: <national_id>"),
        ("Fødselsnummer\n15878512551, SSN 900-12-3456", "Fødselsnummer\n<national_id>, SSN <national_id>"),
        ("BE68 5390 0754 7034 BIC GKCCBEBB", "<account> BIC GKCCBEBB"),
        ("IP-adressen er 8.8.8.8", "IP-adressen er <ip>"),
        ("Betal 500 kr 1234.56.78903", "Betal 500 kr <account>"),
    ],
)
def test_context_decides_whether_a_number_is_pii(text, expected):
    assert mask_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "1940-1945, 2019 2020, 17.05.1814, 2024-05-17, 20240517 og kl. 12:30:45",
        "Ring 2010-2014. Telefonen kostet 12 000 000, og en mobil 45 000 000",
        "45000000 kroner, kr 93456789, 93456789,- og 1.234.123.200 kr, 1.200.000.000 eller +4 500 000 000",
        "Det endte 3-2, 25-21 og 6-4 6-3 7-5, med 25 21 23 25 poeng. Terningkast 5/6",
        "Rundene gikk på 68 70 71 69. Omsetningen ble 45678912 i Chrome 120.0.0.0. Telefon 1880-1920",
        "En kontrakt på 23456789 og en ring til salgs på 23456789 kroner. Kontakt oss på 17.05.2024",
        "Telefonen kom i\n1880-1920, ordre 1701151234, 901301-2385 og DE89 3704 0044 0532 0130 01",
        "Vinnertall: 22 25 31 33 34 35 36",
        "15878512551 og 12345678904 og 1234.56.78904 har feil kontrollsiffer",
        "punkt 2.3.1.4, versjon 91.0.44.124 og 999.1.1.1",
        "ISBN 978-82-03-19876-5, nrk.no/sak-91234567, a.no/?id=91234567 og 3,91234567",
        "vi møtes @ 5 eller @20:00, og kaffe u/melk, std::abs og 1:2:3",
    ],
)
def test_years_amounts_and_scores_are_not_masked(text):
    assert mask_text(text) == text


def test_only_the_requested_types_are_masked():
    assert (
        mask_text("ola@example.no @ola u/ola 91234567", ["handle"], is_reddit=True)
        == "ola@example.no <handle> <handle> 91234567"
    )


def test_numbers_in_real_sentences_are_not_masked(reviews):
    texts = [
        record["text"]
        for language in ("nb", "nn", "da", "sv")
        for record in read_test_data(f"sentences/ud-{language}.jsonl.gz")
    ]
    results = mask_pii(arrays.to_string_array(texts), ["ip", "national_id", "account", "phone"]).to_pylist()
    changed = [text for text, result in zip(texts, results, strict=True) if text != result]
    assert [text for text in changed if not any(word in text.lower() for word in ("tlf", "tel", "ring"))] == []
