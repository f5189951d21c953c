"""Small synthetic task definitions in NorEval's layout, and local copies of three of its real datasets."""

import gzip
import json
import os
from pathlib import Path

from tests.finetune.support import write_rows
from tests.support import TEST_DATA, write_news_items

NOREVAL_DIRECTORY = Path(os.environ.get("NORGLM_NOREVAL", TEST_DATA / "noreval"))
"""A clone of ltgoslo/noreval at the pinned release."""

METRICS_SOURCE = """
def score_sentiment(doc, results):
    prediction = int(results[1][0] > results[0][0])
    pair = (prediction, doc["label"])
    return {"acc": int(prediction == doc["label"]), "recall": pair, "recall_stderr": pair}

def compute_macro_recall(pairs):
    assert hash(tuple(pairs))
    return sum(pairs.count((label, label)) / max(sum(pair[1] == label for pair in pairs), 1) for label in (0, 1)) / 2

def compute_stderr(pairs):
    return 0.0

def score_samples(doc, results):
    return {"chrf": sum(100 * text.count("e") / max(len(text), 1) for text in results[0]) / len(results[0])}

def select_short(dataset):
    return dataset.select(range(4))

def select_long(dataset):
    return dataset.select(range(4, len(dataset)))
"""
NEWS_TEMPLATE = """
dataset_path: example/news
training_split: train
test_split: test
"""
SENTIMENT_TEMPLATE = """
include: _news_yaml
output_type: multiple_choice
doc_to_target: label
process_results: !function metrics.score_sentiment
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_mutual_info, aggregation: mean, higher_is_better: true}
  - {metric: recall, aggregation: !function metrics.compute_macro_recall, higher_is_better: true}
  - {metric: recall_stderr, aggregation: !function metrics.compute_stderr, higher_is_better: false}
metadata: {primary_metric: recall, random_baseline: 0.5, category: understanding, language: nob}
"""
COMPLETION_TEMPLATE = """
include: _news_yaml
tag: completion_nno
output_type: generate_until
doc_to_target: word
process_results: !function metrics.score_samples
generation_kwargs: {until: ["\\n"], do_sample: true, temperature: 1.0, top_k: 0, max_new_tokens: 4}
repeats: 3
filter_list: [{name: sampling, filter: [{function: take_first_k, k: 3}]}]
metric_list: [{metric: chrf, aggregation: mean, higher_is_better: true}]
metadata: {primary_metric: chrf, random_baseline: 0.0, category: knowledge, language: nno}
"""
PAIRS_METADATA = "metadata: {primary_metric: acc, random_baseline: 0.5, category: knowledge, language: [nob, sme]}\n"
PAIRS_TEMPLATE = f"""
include: _news_yaml
output_type: multiple_choice
doc_to_text: ""
doc_to_choice: "{{{{[sentence, sentence[::-1]]}}}}"
doc_to_target: 0
{PAIRS_METADATA}"""
TASK_SETTINGS = {
    "sentiment_nob_cf_p0": """include: _sentiment_yaml
tag: [sentiment_nob, sentiment_nob_cf]
doc_to_text: "Tekst: {{sentence}}\\nTone:"
doc_to_choice: [dårlig, svært god]""",
    "sentiment_nob_cf_p1": """include: _sentiment_yaml
tag: [sentiment_nob, sentiment_nob_cf]
doc_to_text: "{{sentence}} Nyheten er "
doc_to_choice: [trist, glad]""",
    "sentiment_nob_mcf_p0": """include: _sentiment_yaml
tag: [sentiment_nob, sentiment_nob_mcf]
doc_to_text: "{{sentence}}\\nA: trist, B: glad\\nSvar:"
doc_to_choice: [A, B]""",
    "completion_nno_p0": 'include: _completion_yaml\ndoc_to_text: "Hald fram: {{sentence}}"',
    "completion_nno_p1": 'include: _completion_yaml\ndoc_to_text: "{{sentence}}"',
    "pairs_sme_short": "include: _pairs_yaml\nprocess_docs: !function metrics.select_short",
    "pairs_sme_long": "include: _pairs_yaml\nprocess_docs: !function metrics.select_long",
    # These have no NorEval metadata, like the harness's other tasks.
    "greedy": """include: _news_yaml
doc_to_text: "{{text}}"
doc_to_target: word
generation_kwargs: {until: ["er", "\\n"], max_gen_toks: 12}""",
    "next_word": """include: _news_yaml
output_type: loglikelihood
doc_to_text: "{{text}}"
doc_to_target: " {{word}}" """,
    "perplexity": """include: _news_yaml
output_type: loglikelihood_rolling
num_fewshot: 0
doc_to_text: ""
doc_to_target: text""",
}


def write_definitions(directory):
    """Write the task definitions to `directory`, and return it."""
    contents = {
        "metrics.py": METRICS_SOURCE,
        "_news_yaml": NEWS_TEMPLATE,
        "_sentiment_yaml": SENTIMENT_TEMPLATE,
        "_completion_yaml": COMPLETION_TEMPLATE,
        "_pairs_yaml": PAIRS_TEMPLATE,
        "pairs_sme.yaml": f"group: pairs_sme\ntask: [pairs_sme_short, pairs_sme_long]\n{PAIRS_METADATA}",
    } | {f"{name}.yaml": f"task: {name}\n{settings}\n" for name, settings in TASK_SETTINGS.items()}
    directory.mkdir(parents=True)
    for file_name, content in contents.items():
        (directory / file_name).write_text(content)
    return directory


def write_news_dataset(data_directory, test_indices=range(10)):
    """Write the dataset `example/news` of the synthetic tasks. Its texts are items of the quickstart's sample."""
    directory = data_directory / "example" / "news"
    directory.mkdir(parents=True, exist_ok=True)
    for split, indices in {"test": test_indices, "train": range(500, 508)}.items():
        write_news_items(directory / f"{split}.jsonl", indices)
        texts = [json.loads(line)["text"] for line in (directory / f"{split}.jsonl").read_text().splitlines()]
        rows = [
            {"text": text, "sentence": " ".join(text.split()[:5]), "word": text.split()[5], "label": index % 2}
            for index, text in enumerate(texts)
        ]
        write_rows(directory / f"{split}.jsonl", rows)
    return data_directory


def write_noreval_datasets(data_directory, question_count, sentence_count, idiom_count):
    """Write NorQuAD, NoReC's sentences and NorIdiom from the test data, in the layout and columns of the hub's."""

    def read_rows(name):
        with gzip.open(TEST_DATA / "tasks" / f"{name}.jsonl.gz") as lines:
            return list(map(json.loads, lines))

    def read_questions(split):
        return [
            row | {"answers": {key: [answer[key] for answer in row["answers"]] for key in ("text", "answer_start")}}
            for row in read_rows(f"norquad-{split}")
        ]

    def read_sentences(split):
        rows = [row for row in read_rows(f"norec_sentence-3class-{split}") if row["label"] != "Neutral"]
        return [{"review": row["text"], "sentiment": int(row["label"] == "Positive")} for row in rows]

    questions = read_questions("validation")[:question_count]
    rows_by_path = {
        "ltg/norquad/train": read_questions("train")[:50],
        "ltg/norquad/validation": questions,
        "ltg/norquad/test": questions,
        "ltg/norec_sentence/train": read_sentences("train")[:200],
        "ltg/norec_sentence/test": read_sentences("dev")[:sentence_count],
        "Sprakbanken/Norwegian_idioms/test": [row for row in read_rows("noridiom") if row["language"] == "nob"][
            :idiom_count
        ],
    }
    for path, rows in rows_by_path.items():
        (data_directory / path).parent.mkdir(parents=True, exist_ok=True)
        write_rows(data_directory / f"{path}.jsonl", rows)
    data_files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    configs = json.dumps([{"config_name": "binary", "data_files": data_files}])
    (data_directory / "ltg/norec_sentence/README.md").write_text(f"---\nconfigs: {configs}\n---\n")
    return data_directory


def run_hf_backend(model_directory, tasks_directory, task_names, **options):
    """Return the result of the unmodified harness. Datasets are found relative to the working directory."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = HFLM(str(model_directory), dtype="float32", device="cpu", batch_size=8)
    task_manager = TaskManager(include_path=tasks_directory, include_defaults=False)
    return simple_evaluate(model, tasks=list(task_names), task_manager=task_manager, bootstrap_iters=0, **options)
