"""Replaces personally identifiable information (PII) with placeholders such as `<email>` and `<phone>`."""

import ipaddress
import re
from collections.abc import Callable, Collection
from typing import Literal

from norglm.corpus.text.arrays import Texts, map_matching, map_matching_lines, substitute_matching

PiiType = Literal["email", "handle", "ip", "national_id", "account", "phone"]
_MatchPredicate = Callable[[re.Match[str]], bool]

# Cheap RE2 patterns that select the texts and lines on which the full patterns run.
_ADDRESS_PREFILTER = r"@|\bu(?:ser)?/"
_NUMBER_PREFILTER = r"(?:\d[ ./()+-]{0,3}){7}\d|\d\.\d+\.\d+\.\d|[[:xdigit:]]:(?:[[:xdigit:]]*:){2}|[[:xdigit:]]::"

_WORD = "0-9A-Za-z_À-ÖØ-öø-ž"
_EMAIL = (rf"[{_WORD}][{_WORD}.%+&;'-]*@(?:[{_WORD}-]+\.)+[A-Za-z]{{2,}}", "<email>")
_FEDERATED_HANDLE = (rf"(^|[^{_WORD}@])@\w+@[\w-]+\.[\w.-]*\w", r"\1<handle>")
_HANDLE = (rf"(^|[^{_WORD}@]|\bRT)@\d*[A-Za-z_À-ž][{_WORD}]*(?:\.[a-z0-9_]+)*", r"\1<handle>")
_REDDIT_USER = (rf"(?:(^|[^{_WORD}])/|(reddit\.com/))u(?:ser)?/[\w\\-]{{3,22}}", r"\1\2<handle>")
# Applied only to Reddit, because u/ also abbreviates `uten`, as in `kaffe u/melk`.
_SHORT_REDDIT_USER = (rf"(^|[^{_WORD}/])u/[\w\\-]{{3,22}}", r"\1<handle>")

_START = r"(?<!\w)(?<!\d\.)"
_END = r"(?!\w)"
_IPV4 = re.compile(r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|[.,]\d)")
_IPV6 = re.compile(r"(?<!\w)(?<![0-9a-f:]:)(?:[0-9a-f]{1,4}::?){2,7}[0-9a-f]{1,4}(?!\w|:\w)", re.IGNORECASE)
_NORWEGIAN_ID = re.compile(rf"{_START}(?:\d{{6}}|\d\d\.\d\d\.\d\d)[ -]?\d{{3}} ?\d\d{_END}")
_ACCOUNT = re.compile(rf"{_START}(?:NO\d\d ?\d{{4}} ?\d{{4}} ?\d{{3}}|\d{{4}}[ .-]?\d\d[ .-]?\d{{5}}){_END}")
_SWEDISH_ID = re.compile(rf"{_START}(?<!\d-)(?:19|20)?\d{{6}}[-+ ]?\d{{4}}{_END}")
_DANISH_ID = re.compile(rf"{_START}(?<!\d-)(?:0[1-9]|[12]\d|3[01])(?:0[1-9]|1[0-2])\d\d-\d{{4}}(?!\w|-\d)")
# Any grouping of 9 to 12 digits, for numbers that a label identifies.
_LABELLED_ID = re.compile(rf"{_START}\d(?:[ .+-]?\d){{8,11}}{_END}")
_IBAN = re.compile(r"(?<!\w)[A-Z]{2}\d\d(?:[ -]?[A-Z0-9]{4}){2,7}(?:[ -]?[A-Z0-9]{1,3})?(?!\w)")
_INTERNATIONAL = (
    r"(?:\((?:\+|00)4[5-7]\)|(?:\+|00)4[5-7])(?:[ .-]?\d){8}"
    r"|(?:\+|00)[1-9]\d{0,2}(?: ?\(\d{1,4}\))?(?:[ -]?\d){7,11}"
)
# Digit groupings that are rarely anything but a phone number.
_DISTINCTIVE_GROUPING = (
    r"[489]\d\d \d\d \d{3}|[49]\d\d \d{3} \d\d|[49]\d{7}"  # Norwegian mobiles.
    r"|07\d-?\d{3} ?\d\d ?\d\d|0\d{1,3}-\d\d\d? \d\d\d? \d\d"  # Swedish numbers.
)
_PAIRS = r"[2-9]\d(?: \d\d){3}"
_ANY_GROUPING = r"0\d{1,4}[ /-](?:[ -]?\d){5,8}|(?:\d[ .-]?){7}\d|0\d{8,10}|\(?\d{3}\)?[ .-]\d{3}[.-]\d{4}"
_PHONE = re.compile(
    r"(?=[\d(+])(?<![\w=+#])(?:(?<!\d[.,-])|(?<=\d{8},))"
    rf"(?:(?P<international>{_INTERNATIONAL})|(?P<distinctive>{_DISTINCTIVE_GROUPING})|(?P<pairs>{_PAIRS})"
    rf"|{_ANY_GROUPING})"
    r"(?![\w%]|[.:-]\d|,\d(?!\d{7}))"
)

_UNIT = r"(?:kr|kroner|kronor|nok|sek|dkk|usd|eur|euro|dollar|pund)\b|[$€£]"
_UNIT_BEFORE = re.compile(rf"(?:\b{_UNIT})\.? ?$|(?:omsetning|budsjett|overskudd|underskudd)\D*$", re.IGNORECASE)
_QUANTITY_NOUNS = "poeng|prosent|stemmer|tonn|km|kwh|innbyggere|mennesker|personer|ganger|visninger"
_UNIT_AFTER = re.compile(rf",-| ?(?:(?:{_UNIT})(?!\.? ?\d)|(?:{_QUANTITY_NOUNS})\b)", re.IGNORECASE)
_PHONE_LABEL = (
    r"tlf|tel|tfn|mob|fa(?:x|ks)|ring|sms|vipps|swish|mobilepay|whatsapp|phone|call|cell|handy|rufnummer|sentralbord|"
    r"nummeret mitt|mitt nummer|"
    r"växel|telefovdna|telefuvdna|\w*(?:telefon|telephone|mobil)(?:en?|nr|nummer|nummeret|numret)?"
)
_PHONE_BEFORE = re.compile(
    rf"\b(?:{_PHONE_LABEL})(?:\W+(?:nr|nummer|number|meg|mig|oss|os|mitt|er|är|is|ist|på|till?|me|us|at|on))*"
    r"(?:(?<=til)(?: \w+){1,2} er|(?<=till)(?: \w+){1,2} är)?"
    r"\W{0,3}(?:\d[\d ]{7,} ?(?:eller|og|/|,) ?)?$",
    re.IGNORECASE,
)
# A request to call, and then a preposition within a few words, or only a name.
_CALL_BEFORE = re.compile(
    r"\b(?i:ring(?:j?e|er|a|es)?|kontakt(?:er?|a|es|as|person|ieren)?(?: med)?|nås|nå (?:oss?|me?g|mig)|tr[eæ]ffes|"
    r"call|contact|reach(?:ed)?|(?:an)?rufen?|erreich(?:en|bar)|riŋge\w*|oktavuo[hđ]\w+)\b:?"
    r"(?:(?:,? [\w-]+){0,5} (?:på|via|at|on|unter|uns an|nummer|nr\.?|nummirii)|(?: [A-ZÆØÅÄÖÜÁČŠ][\w-]+){0,3},?)"
    r":?\s\(?(?:\d[\d ]{7,} (?:eller|or|oder) )?$"
)
_ID_LABEL = (
    r"(?:fødsels|person|samordnings|d-|cpr[- ]?)(?:nummer(?:et)?|numret|nr)|fnr|pnr|cpr|ssn|social security number|"
    r"steuer-?id|steueridentifikationsnummer|persovdnanummir"
)
_ID_BEFORE = re.compile(rf"\b(?:{_ID_LABEL})(?:\W+(?:er|är|is|ist))?\W{{0,3}}$", re.IGNORECASE)
# HTML's <dt> and <dd>, and many contact pages, put a label on the line above its number. In RE2, \w is ASCII.
_LABEL_ABOVE_NUMBER = rf"(?i)(?:{_PHONE_LABEL}|{_ID_LABEL}|kontakt|contact|på)\W{{0,2}}\n\W{{0,2}}\d"
_ADJACENT_LINES = re.compile(r"^.*(?:\n\W{0,2}\d.*)+", re.MULTILINE)
_NUMBERING_BEFORE = re.compile(r"(?:\b(?:v|vers[ij]on|punkt|pkt|kap|kapittel|avsnitt|section)|§)\W{0,2}$", re.I)
_IP_BEFORE = re.compile(r"\b(?:ip|dns|server)\w*\b.{0,20}$|//$", re.IGNORECASE)
_DATE_OR_ROUND_NUMBER = re.compile(
    r"(?:1[5-9]|20)\d\d[ -](?:1[5-9]|20)\d\d|\d\d[.-]\d\d[.-]\d{4}|\d{4}-\d\d-\d\d|[\d .]+[ .]000"
)
_CONTEXT_LENGTH = 40
_CALL_CONTEXT_LENGTH = 70


def mask_pii(texts: Texts, pii_types: Collection[PiiType], is_reddit: bool = False) -> Texts:
    """Replace each occurrence of `pii_types` with its placeholder. `is_reddit` also makes `u/name` a handle."""
    substitutions = [_EMAIL] if "email" in pii_types else []
    if "handle" in pii_types:
        substitutions = [_FEDERATED_HANDLE, *substitutions, _HANDLE, _REDDIT_USER]
        if is_reddit:
            substitutions.append(_SHORT_REDDIT_USER)

    def mask_numbers(line: str) -> str:
        if "account" in pii_types:
            line = _IBAN.sub(_mask_iban, line)
        for pii_type, pattern, is_pii in _NUMBER_DETECTORS:
            if pii_type in pii_types:
                line = _replace_matches(line, pattern, is_pii, f"<{pii_type}>")
        return line

    def mask_numbers_below_labels(text: str) -> str:
        return _ADJACENT_LINES.sub(lambda match: mask_numbers(match[0]), text)

    texts = substitute_matching(texts, _ADDRESS_PREFILTER, substitutions)
    texts = map_matching(texts, _LABEL_ABOVE_NUMBER, mask_numbers_below_labels)
    return map_matching_lines(texts, _NUMBER_PREFILTER, mask_numbers)


def _replace_matches(line: str, pattern: re.Pattern[str], is_pii: _MatchPredicate, placeholder: str) -> str:
    return pattern.sub(lambda match: placeholder if is_pii(match) else match[0], line)


def _get_left_context(match: re.Match[str], length: int = _CONTEXT_LENGTH) -> str:
    return match.string[max(match.start() - length, 0) : match.start()]


def _get_right_context(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + _CONTEXT_LENGTH]


def _is_amount(match: re.Match[str]) -> bool:
    left_context = _get_left_context(match)
    unit = _UNIT_BEFORE.search(left_context)
    # In `500 kr. 1234.56.78903`, the unit belongs to the preceding number.
    has_unit_before = unit and not left_context[: unit.start()].rstrip()[-1:].isdigit()
    return bool(has_unit_before or _UNIT_AFTER.match(_get_right_context(match)))


def _get_last_digits(match: re.Match[str], count: int) -> list[int]:
    return [int(character) for character in match[0] if character.isdecimal()][-count:]


def _passes_mod11(digits: list[int], weights: tuple[int, ...]) -> bool:
    return sum(digit * weight for digit, weight in zip(digits, weights, strict=False)) % 11 == 0


def _has_valid_last_check_digit(match: re.Match[str]) -> bool:
    return _passes_mod11(_get_last_digits(match, 11), (5, 4, 3, 2, 7, 6, 5, 4, 3, 2, 1))


def _is_account(match: re.Match[str]) -> bool:
    # One number in eleven passes the checksum by chance, so ungrouped digits must not look like anything else.
    is_in_url_or_list = re.search(r"[/=#]$|\d[,-]$", _get_left_context(match))
    is_other_number = match[0].endswith("0000") or _is_amount(match) or is_in_url_or_list
    return _has_valid_last_check_digit(match) and not (match[0].isdigit() and is_other_number)


def _is_norwegian_id(match: re.Match[str]) -> bool:
    digits = _get_last_digits(match, 11)
    day = (10 * digits[0] + digits[1]) % 40  # D-numbers add 40.
    month = (10 * digits[2] + digits[3]) % 40  # H-numbers add 40, and synthetic test numbers add 80.
    is_date = 1 <= day <= 31 and 1 <= month <= 12
    return is_date and _passes_mod11(digits, (3, 7, 6, 1, 8, 9, 4, 5, 2, 1)) and _has_valid_last_check_digit(match)


def _is_swedish_id(match: re.Match[str]) -> bool:
    digits = _get_last_digits(match, 10)
    month = 10 * digits[2] + digits[3]
    day = (10 * digits[4] + digits[5]) % 60  # Coordination numbers add 60.
    luhn_sum = sum(sum(divmod(digit * (2 - index % 2), 10)) for index, digit in enumerate(digits))
    # Ten ungrouped digits pass the checksum too often by chance, so they are masked only after a label.
    is_ungrouped = match[0].isdigit() and len(match[0]) == 10
    is_other_number = is_ungrouped or _is_amount(match) or _get_left_context(match).endswith(("/", "="))
    return 1 <= month <= 12 and 1 <= day <= 31 and luhn_sum % 10 == 0 and not is_other_number


def _is_danish_id(match: re.Match[str]) -> bool:
    """Decide from the context alone, because CPR numbers have had no check digit since 2007."""
    left_context = _get_left_context(match)
    return not (_is_amount(match) or _PHONE_BEFORE.search(left_context) or left_context.endswith("/"))


def _has_id_label(match: re.Match[str]) -> bool:
    return bool(_ID_BEFORE.search(_get_left_context(match)))


def _mask_iban(match: re.Match[str]) -> str:
    """Mask the longest run of groups with a valid ISO 13616 checksum, since `match` may include the next word."""
    groups = match[0].split(" ")
    for group_count in range(len(groups), 0, -1):
        iban = "".join(groups[:group_count]).replace("-", "")
        if len(iban) >= 15 and int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1:
            return " ".join(["<account>", *groups[group_count:]])
    return match[0]


def _is_ip(match: re.Match[str]) -> bool:
    try:
        address = ipaddress.ip_address(match[0])
    except ValueError:
        return False
    if address.version == 6:
        return any(map(str.isdigit, match[0]))
    may_be_section_number = max(address.packed) < 32 and address.packed[0] != 10  # Such as 2.3.1.4.
    left_context = _get_left_context(match)
    has_other_label = _NUMBERING_BEFORE.search(left_context) or _PHONE_BEFORE.search(left_context)
    is_other_number = may_be_section_number or match[0].endswith(".0.0") or has_other_label or _is_amount(match)
    return bool(_IP_BEFORE.search(left_context)) or not is_other_number


def _is_phone(match: re.Match[str]) -> bool:
    if match["international"]:
        return not re.fullmatch(r"\+\d{1,3}(?: \d{3})+", match[0])
    left_context = _get_left_context(match)
    if _PHONE_BEFORE.search(left_context):
        return not _DATE_OR_ROUND_NUMBER.fullmatch(match[0])
    if _CALL_BEFORE.search(_get_left_context(match, _CALL_CONTEXT_LENGTH)):
        return not (_DATE_OR_ROUND_NUMBER.fullmatch(match[0]) or _is_amount(match))
    if match["pairs"]:
        numbers = list(map(int, match[0].split()))
        looks_like_scores = max(numbers) - min(numbers) <= 15
        follows_pair = re.search(r"\b\d\d? $", left_context)
        precedes_pair = re.match(r" \d\d?(?: \d|\.?$)", _get_right_context(match))
        return not (looks_like_scores or follows_pair or precedes_pair or _is_amount(match))
    is_in_url = re.search(r"\.[a-z]{2,}/\S*$", left_context)
    return bool(match["distinctive"]) and not (is_in_url or _is_amount(match) or re.fullmatch(r"\d+000", match[0]))


# Applied in order. A match of the pattern is masked if the predicate accepts it.
_NUMBER_DETECTORS: tuple[tuple[PiiType, re.Pattern[str], _MatchPredicate], ...] = (
    ("ip", _IPV4, _is_ip),
    ("ip", _IPV6, _is_ip),
    ("national_id", _NORWEGIAN_ID, _is_norwegian_id),
    ("national_id", _LABELLED_ID, _has_id_label),
    ("national_id", _SWEDISH_ID, _is_swedish_id),
    ("national_id", _DANISH_ID, _is_danish_id),
    ("account", _ACCOUNT, _is_account),
    ("phone", _PHONE, _is_phone),
)
