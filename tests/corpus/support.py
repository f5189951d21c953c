"""Synthetic documents, and readers for the output of `prepare` that are independent of its code."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from norglm.io.schemas import Manifest
from tests.support import TEST_DATA

SPLITS = ("train", "validation")
PARAGRAPHS = {
    "nb": "Jeg vet ikke hvorfor hun ble hjemme, men de andre kommer nok senere i kveld. Det er mye å gjøre før helgen, "
    "og noen av oss har allerede begynt å rydde ute på gården.",
    "nn": "Eg veit ikkje kvifor ho vart heime, men dei andre kjem nok seinare i kveld. Det er mykje å gjere før helga, "
    "og nokre av oss har alt byrja å rydde ute på garden.",
    "da": "Jeg ved ikke, hvorfor hun blev hjemme, men de andre kommer nok senere i aften. Der er meget at lave inden "
    "weekenden, og nogle af os er allerede begyndt at rydde op ude på gården.",
    "sv": "Jag vet inte varför hon stannade hemma, men de andra kommer nog senare i kväll. Det är mycket att göra före "
    "helgen, och några av oss har redan börjat städa ute på gården.",
    "de": "Ich weiß nicht, warum sie zu Hause geblieben ist, aber die anderen kommen wohl später am Abend. Vor dem "
    "Wochenende ist viel zu tun, und einige von uns räumen schon auf dem Hof auf.",
    "en": "I do not know why she stayed at home, but the others will probably come later tonight. There is a lot to do "
    "before the weekend, and some of us have already started to tidy the yard.",
    "se": "Mun in dieđe manne son bázii ruoktot, muhto earát bohtet gal maŋŋelis odne eahkedis. Lea ollu bargu ovdal "
    "vahkkoloahpa, ja muhtumat mis leat juo álgán čorget olgun šiljus dál.",
    "is": "Ég veit ekki af hverju hún var heima, en hinir koma líklega seinna í kvöld. Það er mikið að gera fyrir "
    "helgina, og sum okkar eru þegar byrjuð að taka til úti í garði.",
    "fo": "Eg veit ikki, hví hon var heima, men hini koma helst seinni í kvøld. Tað er nógv at gera áðrenn "
    "vikuskiftið, og summi av okkum eru longu byrjað at rudda úti í túninum.",
}
_WORDS = """og i er det som på en til av for med at har ikke jeg hun noen mye bare hjemme kommunen skolen veien byen
været boken regjeringen foreldrene arbeidet hverdagen spørsmålet mulighet utvikling virksomhet hvordan hvorfor
fremdeles allerede kanskje ønsker trenger forteller begynner fortsetter behøver vanskelig viktig spennende hyggelig
selv ble uken høyere mener sier noe dette disse hvem ham deres sammen likevel nemlig tidligere forskjellige
synes""".split()


def make_article(seed, sentence_count=8):
    """Return Bokmål words in random order, so that articles with different seeds are not near duplicates."""
    generator = random.Random(seed)
    return " ".join(" ".join(generator.sample(_WORDS, 10)).capitalize() + "." for _ in range(sentence_count))


def make_articles(start, stop):
    return [{"id": f"a{seed}", "text": make_article(seed)} for seed in range(start, stop)]


def write_jsonl(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_test_data(name):
    with gzip.open(TEST_DATA / name) as file:
        return [json.loads(line) for line in file]


def join_treebank_sentences(language, min_characters, separator=" "):
    """Return passages of consecutive treebank sentences, each with at least `min_characters` characters."""
    passages = []
    passage = ""
    for sentence in read_test_data(f"sentences/ud-{language}.jsonl.gz"):
        passage = f"{passage}{separator}{sentence['text']}".lstrip()
        if len(passage) >= min_characters:
            passages.append(passage)
            passage = ""
    return passages


def read_manifest(directory="data"):
    return Manifest.read(Path(directory) / "manifest.json")


def read_retained_documents(directory="data", column="text"):
    """Return a mapping from each kept document's id to its value in `column`."""
    table = pq.read_table(Path(directory) / "documents")
    return dict(zip(table["id"].to_pylist(), table[column].to_pylist(), strict=True))


def read_dropped_samples(reason, directory="data"):
    return [json.loads(line) for line in (Path(directory) / "dropped" / f"{reason}.jsonl").read_bytes().splitlines()]


def decode_split(split, directory="data", pattern="*/*"):
    """Return the texts of a split, read with only numpy and tokenizers, as docs/formats.md describes."""
    directory = Path(directory)
    manifest = json.loads((directory / "manifest.json").read_text())
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer" / "tokenizer.json"))
    texts = []
    for path in sorted((directory / "shards" / split).glob(f"{pattern}/*.tokens")):
        token_ids = np.fromfile(path, manifest["dtype"])
        offsets = np.fromfile(path.with_suffix(".offsets"), "<u8")
        assert np.array_equal(np.flatnonzero(token_ids == manifest["tokenizer"]["eos_id"]) + 1, offsets[1:])
        texts += tokenizer.decode_batch([document.tolist() for document in np.split(token_ids, offsets[1:-1])])
    return texts


def read_corpus_files(directory):
    """Return the contents of a corpus's output files by relative path, without the run's logs and step records."""
    patterns = ("manifest.json", "documents/**/*.parquet", "shards/**/*.*", "tokenizer/*", "dropped/*")
    paths = [path for pattern in patterns for path in Path(directory).glob(pattern)]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def get_modification_times(directory="data"):
    """Return the modification time of the main output of each step and partition, by relative path."""
    patterns = ("steps/filter/*/*.parquet", "documents/*/*", "shards/train/*/*/*.tokens")
    paths = [path for pattern in patterns for path in Path(directory).glob(pattern)]
    return {str(path.relative_to(directory)): path.stat().st_mtime_ns for path in paths}


def find_rewritten_files(previous_times, directory="data"):
    return {name for name, time in get_modification_times(directory).items() if previous_times.get(name) != time}
