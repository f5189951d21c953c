"""Generates synthetic Norwegian news items, with summaries and questions, from templates.

Every person and event is fictional. The text serves to test the tools and contains no real facts.
"""

import random
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StoryTemplate:
    subjects: tuple[str, ...]
    lead: str
    details: tuple[str, ...]
    quotes: tuple[str, ...]
    speaker: str
    summary: str
    question: str
    """A question whose answer is the `number` in `lead`."""


_TOWNS = "Alta Arendal Bergen Bodø Drammen Førde Gjøvik Hamar Harstad Molde Narvik Røros Skien Tromsø Ålesund".split()
_FIRST_NAMES = "Anne Bjørn Eirik Håkon Ingrid Kari Lars Marit Nora Ola Pål Silje Solveig Tor Åse Øystein".split()
_LAST_NAMES = "Aas Bakken Berg Dahl Fjeld Haugen Holm Lund Moen Nygård Rønning Solheim Strand Sæther Vik".split()
_DAYS = "mandag tirsdag onsdag torsdag fredag lørdag søndag".split()
_MONTHS = "januar februar mars april mai juni juli august september oktober november desember".split()

_TEMPLATES = (
    StoryTemplate(
        subjects=("en ny skole", "et nytt bibliotek", "en svømmehall", "et sykehjem", "en ny bru", "et kulturhus"),
        lead="Kommunestyret i {town} vedtok {day} å bygge {subject} til {number} millioner kroner.",
        details=(
            "Arbeidet skal etter planen begynne i {month}.",
            "Vedtaket ble gjort mot {small_number} stemmer.",
            "Saken har vært diskutert i flere år.",
            "Opposisjonen frykter at prosjektet blir dyrere enn ventet.",
        ),
        quotes=("Dette er en stor dag for hele kommunen", "Innbyggerne har ventet lenge nok"),
        speaker="ordfører",
        summary="{town} skal bygge {subject} til {number} millioner kroner.",
        question="Hvor mange millioner kroner skal prosjektet koste?",
    ),
    StoryTemplate(
        subjects=("kraftig vind", "store snømengder", "flom", "et jordras", "lyn og torden"),
        lead="Rundt {number} husstander i {town} mistet strømmen {day} på grunn av {subject}.",
        details=(
            "Flere veier er stengt, og bussene står.",
            "Ingen personer er meldt skadet.",
            "Montørene regner med å være ferdige om {small_number} timer.",
            "Meteorologene venter roligere vær mot slutten av uka.",
        ),
        quotes=("Vi ber folk om å holde seg hjemme", "Mannskapene våre jobber så fort de kan"),
        speaker="beredskapssjef",
        summary="Rundt {number} husstander i {town} ble strømløse etter {subject}.",
        question="Hvor mange husstander mistet strømmen?",
    ),
    StoryTemplate(
        subjects=("skirennet", "sykkelrittet", "motbakkeløpet", "seilasen", "sjakkturneringen"),
        lead="Hele {number} deltakere stilte til start i {subject} i {town} {day}.",
        details=(
            "Det er ny rekord for arrangementet.",
            "Vinneren kom fra {other_town} og ledet hele veien.",
            "Frivillige serverte kaffe og vafler til publikum.",
            "Neste år flyttes konkurransen til {month}.",
        ),
        quotes=("Stemningen var fantastisk fra start til mål", "Vi hadde ikke klart dette uten de frivillige"),
        speaker="arrangør",
        summary="Til sammen {number} personer deltok i {subject} i {town}.",
        question="Hvor mange deltakere stilte til start?",
    ),
    StoryTemplate(
        subjects=("et verft", "et meieri", "en møbelfabrikk", "et fiskemottak", "et sagbruk", "et bakeri"),
        lead="Eierne av {subject} i {town} sa {day} at de vil ansette {number} nye medarbeidere.",
        details=(
            "Bakgrunnen er en stor bestilling fra en kunde i {other_town}.",
            "Omsetningen økte med {small_number} prosent i fjor.",
            "De første stillingene lyses ut i {month}.",
            "Bedriften ønsker også å ta inn flere lærlinger.",
        ),
        quotes=("Vi har aldri hatt så mye å gjøre", "Utfordringen er å finne nok fagfolk"),
        speaker="daglig leder",
        summary="Det blir {number} nye jobber ved {subject} i {town}.",
        question="Hvor mange nye medarbeidere skal ansettes?",
    ),
    StoryTemplate(
        subjects=("en ny spillefilm", "en dokumentar om havet", "en komedie", "en film for barn", "en krimfilm"),
        lead="Over {number} publikummere så premieren på {subject} i {town} {day}.",
        details=(
            "Filmen er spilt inn i {other_town}.",
            "Filmen er både morsom og alvorlig, mener anmelderne.",
            "Innspillingen tok {small_number} måneder.",
            "Den kommer på kino over hele landet i {month}.",
        ),
        quotes=("Jeg er rørt over mottakelsen", "Denne historien har jeg alltid ønsket å fortelle"),
        speaker="regissør",
        summary="Premieren på {subject} samlet over {number} publikummere i {town}.",
        question="Hvor mange publikummere så premieren?",
    ),
    StoryTemplate(
        subjects=("mynter", "pilspisser", "glassperler", "potteskår", "fiskekroker"),
        lead="Arkeologer fortalte {day} at de har funnet {number} {subject} på et jorde i {town}.",
        details=(
            "Gjenstandene er trolig fra vikingtiden.",
            "Det var en bonde som først meldte fra om funnet.",
            "Utgravingen fortsetter i {small_number} uker til.",
            "Funnet skal stilles ut på museet i {other_town}.",
        ),
        quotes=("Slike funn gjør vi svært sjelden", "Nå kan vi lære mer om hvordan folk levde her"),
        speaker="arkeolog",
        summary="Det er funnet {number} gamle {subject} i {town}.",
        question="Hvor mange gjenstander ble funnet?",
    ),
)


def generate_news_item(index: int) -> dict[str, Any]:
    """Return the news item that `index` seeds."""
    rng = random.Random(index)
    template = rng.choice(_TEMPLATES)
    town, other_town = rng.sample(_TOWNS, 2)
    speaker_name = f"{rng.choice(_FIRST_NAMES)} {rng.choice(_LAST_NAMES)}"
    values = {
        "subject": rng.choice(template.subjects),
        "town": town,
        "other_town": other_town,
        "day": rng.choice(_DAYS),
        "month": rng.choice(_MONTHS),
        "number": str(rng.randrange(20, 400, 5)),
        "small_number": str(rng.randint(2, 12)),
    }
    first_detail, *other_details = rng.sample(template.details, rng.randint(2, 4))
    quote = f"«{rng.choice(template.quotes)}», sier {template.speaker} {speaker_name}."
    return {
        "id": f"synthetic-{index}",
        "synthetic": True,
        "lang": "nb",
        "text": f"{template.lead} {first_detail}\n{quote}\n{' '.join(other_details)}".format_map(values),
        "summary": template.summary.format_map(values),
        "questions": [
            {"question": template.question, "answer": values["number"]},
            {"question": "Hvor skjedde dette?", "answer": town},
            {"question": "Hvem uttaler seg i saken?", "answer": speaker_name},
        ],
    }


def generate_pretraining_item(index: int) -> dict[str, Any]:
    """Return a news item whose text repeats its facts. From plain articles, a tiny model does not learn to copy."""
    item = generate_news_item(index)
    town = item["questions"][1]["answer"]
    summary = item["summary"]
    return item | {"text": f"Nytt fra {town}: {summary}\n{item['text']}\nKort fortalt: {summary}\nMer fra {town}."}


def generate_conversation(index: int) -> dict[str, Any]:
    """Return a conversation in which the user asks for a summary of a news item's lead, and then for its town."""
    item = generate_news_item(index)
    lead = item["text"].partition(". ")[0]
    town_question = item["questions"][1]
    messages = [
        {"role": "user", "content": f"Oppsummer: {lead}."},
        {"role": "assistant", "content": item["summary"]},
        {"role": "user", "content": town_question["question"]},
        {"role": "assistant", "content": f"Det skjedde i {town_question['answer']}."},
    ]
    return {"id": item["id"], "synthetic": True, "messages": messages}
