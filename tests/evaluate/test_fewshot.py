"""Few-shot examples, multiple choice, exact match and token F1 in users' own tasks."""

import csv
import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm.errors import UserError
from norglm.evaluate.config import EvalTaskConfig
from norglm.io.readers import find_single_file
from norglm.metrics.scores import build_metrics
from norglm.models import prefix_tree
from norglm.tasks import choices, fewshot
from norglm.tasks.chat_template import install_chat_template
from norglm.tasks.config import SavedTask
from norglm.tasks.reading import Row
from tests.evaluate.support import (
    evaluate_arguments,
    get_column,
    make_chat_response,
    read_run_predictions,
    serve_endpoint,
)
from tests.finetune.support import build_tokenizer, write_rows

QUESTION_TASK = {"prompt": "{question}\nSvar:", "answer": "answer", "new_tokens": 4}
QUIZ_TASK = {"prompt": "{question}\nSvar:", "label": "label", "choices": "options"}
QUESTIONS = [{"question": f"Hva er {index} + 1?", "answer": str(index + 1)} for index in range(8)]
OPTIONS = ["ja", "nei, aldri i livet", "kanskje", "det er en ny rekord i kommunen"]
QUIZ = [
    {"question": f"Spørsmål {index}?", "options": OPTIONS[index % 3 :], "label": "AB"[index % 2]} for index in range(6)
]


def evaluate_task(model, directory, task, data, *overrides, run_name="run"):
    """Return the result and the predictions of `task`. `data` is a location, or the rows of a test file."""
    location = write_rows(directory / "rows.jsonl", data) if isinstance(data, list) else data
    recipe_path = directory / "recipe.yaml"
    recipe_path.write_text(json.dumps({"stage": "evaluate", "tasks": {"own": task | {"data": str(location)}}}))
    arguments = [str(recipe_path), f"model={model}", f"out={directory / run_name}", "precision=fp32", *overrides]
    return evaluate_arguments(arguments).tasks["own"], read_run_predictions(directory / run_name, "own")


def record_prompts(directory, task, data, *overrides, reply="1", run_name="run"):
    """Evaluate a mock endpoint, and return its prompts in the order of the rows, and the result."""
    with serve_endpoint(lambda prompt: make_chat_response(reply)) as (url, requests):
        settings = [f"endpoint.url={url}", "endpoint.parallel=1", "endpoint.identity=mock", *overrides]
        result, _ = evaluate_task("gpt", directory, task, data, *settings, run_name=run_name)
    return [request["messages"][0]["content"] for request in requests], result


def test_examples_come_from_other_rows_and_are_shared(tmp_path):
    task = QUESTION_TASK | {"num_fewshot": 3}
    rows = QUESTIONS + QUESTIONS[:4]
    prompts, result = record_prompts(tmp_path, task, rows)
    assert result.method == "endpoint, 3-shot"
    for prompt, row in zip(prompts, rows, strict=True):
        *examples, question = prompt.split("\n\n")
        assert question == f"{row['question']}\nSvar:"
        assert len(set(examples)) == 3
        assert set(examples) <= {f"{other['question']}\nSvar: {other['answer']}" for other in rows if other != row}
    assert len({prompt.rpartition("\n\n")[0] for prompt in prompts}) == 4  # Only the 3 examples have another prefix.
    assert record_prompts(tmp_path, task, rows, "limit=2", run_name="limited")[0] == prompts[:2]
    assert record_prompts(tmp_path, task, rows, "seed=1", run_name="reseeded")[0] != prompts
    with pytest.raises(UserError, match="came from another"):
        record_prompts(tmp_path, task, rows, "seed=1")
    with pytest.raises(UserError, match="num_fewshot is 8, but only 7 few-shot examples differ"):
        record_prompts(tmp_path, task | {"num_fewshot": 8}, rows, run_name="too_many")


def test_examples_come_from_the_training_split_with_label_words(tmp_path):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/train.jsonl", [{"text": "Bra {x}", "label": 1}])
    write_rows(tmp_path / "data/test.jsonl", [{"text": "Fint", "label": 1}, {"text": "Trist", "label": 0}])
    task = {"prompt": "{text}", "label": "label", "question": "{text} Tone:", "label_words": ["sur", "glad"]}
    task |= {"num_fewshot": 1, "fewshot_delimiter": "\n{}\n"}
    prompts, _ = record_prompts(tmp_path, task, tmp_path / "data")
    assert prompts == ["Bra {x} Tone: glad\n{}\nFint Tone:", "Bra {x} Tone: glad\n{}\nTrist Tone:"]
    task["fewshot_data"] = str(write_rows(tmp_path / "other.jsonl", [{"text": "Uff", "label": 0}]))
    assert record_prompts(tmp_path, task, tmp_path / "data", run_name="other")[0][0] == "Uff Tone: sur\n{}\nFint Tone:"


def test_examples_of_a_rows_own_group_are_avoided():
    task = EvalTaskConfig(prompt="{context} {question}", answer="answer")
    rows = [Row("", {"context": f"{index % 3}", "question": f"{index}"}, "a", f"{index % 3}") for index in range(12)]
    for seed in range(5):
        for row in fewshot.attach_examples(rows, fewshot.sample_candidates(rows, task, 2, seed), task, 2):
            assert {example.group for example in row.fewshot_examples} == {"0", "1", "2"} - {row.group}


@pytest.mark.parametrize("style", ["gpt2", "llama"])
def test_prompts_lose_complete_examples_and_become_turns_in_a_chat_template(style):
    tokenizer = build_tokenizer(style)
    examples = tuple(Row("", {"question": row["question"]}, row["answer"], "") for row in QUESTIONS[:3])
    fields = fewshot.merge_fields(Row("", {"question": "Hvor?"}, "", "", fewshot_examples=examples))

    def encode_prompt(max_tokens, **settings):
        task = EvalTaskConfig(**QUESTION_TASK, max_tokens=max_tokens, answer_tokens=1, **settings)
        return fewshot.FewshotPromptEncoder(task, tokenizer, 3, "\n\n").encode_prompts([fields])[0]

    for count in range(4):
        text = "".join(f"{row['question']}\nSvar: {row['answer']}\n\n" for row in QUESTIONS[:count]) + "Hvor?\nSvar:"
        expected_ids = tokenizer(text).input_ids
        prompt = encode_prompt(len(expected_ids) + 3)
        assert (prompt.token_ids, prompt.is_truncated, prompt.dropped_example_count) == (
            expected_ids,
            count < 3,
            3 - count,
        )

    install_chat_template(tokenizer)
    messages = []
    for row in QUESTIONS[:3]:
        messages.append({"role": "user", "content": f"{row['question']}\nSvar:"})
        messages.append({"role": "assistant", "content": row["answer"]})
    messages.append({"role": "user", "content": "Hvor?\nSvar:"})
    expected_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert encode_prompt(500, chat_template=True).token_ids == expected_ids


def test_choices_match_transformers_and_share_the_examples(get_base_model, tmp_path, monkeypatch):
    model_directory = get_base_model("llama")
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    example = {"question": "Er det en ny rekord i kommunen i år? " * 3 + "Hvor?", "options": OPTIONS, "label": "C"}
    task = QUIZ_TASK | {"num_fewshot": 1, "fewshot_data": str(write_rows(tmp_path / "examples.jsonl", [example]))}
    trees = []
    build_tree_inputs = prefix_tree.build_tree_inputs
    monkeypatch.setattr(
        prefix_tree, "build_tree_inputs", lambda batch, device: trees.extend(batch) or build_tree_inputs(batch, device)
    )
    result, records = evaluate_task(model_directory, tmp_path, task, QUIZ)

    probabilities = []
    for row, record in zip(QUIZ, records, strict=True):
        prompt = f"{example['question']}\nSvar: kanskje\n\n{row['question']}\nSvar:"
        log_likelihoods = []
        for option in row["options"]:
            token_ids = torch.tensor(tokenizer(f"{prompt} {option}").input_ids)
            log_probs = model(token_ids[None, :-1]).logits[0].log_softmax(1).gather(1, token_ids[1:, None])
            log_likelihoods.append(log_probs[len(tokenizer(prompt).input_ids) - 1 :].sum().item())
        scores = torch.tensor(log_likelihoods)
        assert list(record["probabilities"].values()) == pytest.approx(scores.softmax(0).tolist(), rel=1e-3)
        assert record["prediction"] == row["options"][scores.argmax()]
        assert (
            record["prediction_norm"]
            == row["options"][(scores / torch.tensor(list(map(len, row["options"])))).argmax()]
        )
        assert record["reference"] == row["options"]["AB".index(row["label"])]
        probabilities.append(scores.softmax(0)["AB".index(row["label"])].item())
    assert get_column(records) != get_column(records, "prediction_norm")
    assert result.scores == pytest.approx(
        {
            "accuracy": 100 * sum(record["prediction"] == record["reference"] for record in records) / 6,
            "accuracy_norm": 100 * sum(record["prediction_norm"] == record["reference"] for record in records) / 6,
            "correct_probability": 100 * sum(probabilities) / 6,
        },
        rel=1e-3,
    )
    assert [tokenizer.decode(tree.prefix).count("Svar: kanskje") for tree in trees] == [1]


def test_generation_matches_transformers_and_reports_dropped_examples(get_base_model, tmp_path):
    model_directory = get_base_model("gpt2")
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    examples_path = write_rows(tmp_path / "examples.jsonl", QUESTIONS[:1])
    task = QUESTION_TASK | {"num_fewshot": 1, "fewshot_data": str(examples_path), "stop": []}
    rows = [QUESTIONS[1], {"question": "æ " * 200, "answer": "a"}]
    result, records = evaluate_task(model_directory, tmp_path, task, rows)
    inputs = tokenizer("Hva er 0 + 1?\nSvar: 1\n\nHva er 1 + 1?\nSvar:", return_tensors="pt")
    output = AutoModelForCausalLM.from_pretrained(model_directory).generate(**inputs, max_new_tokens=4)
    assert records[0]["prediction"] == tokenizer.decode(output[0, -4:], skip_special_tokens=True).strip()
    assert [record.get("dropped_examples") for record in records] == [None, 1]
    assert "1 prompts have fewer few-shot examples, to fit in max_tokens" in result.notes


def test_an_endpoint_selects_a_choice_by_number_from_table_columns(tmp_path):
    path = tmp_path / "quiz.csv"
    path.write_text("question;a;b;c;label\nHovedstad?;Bergen;Oslo;;2\nStørst?;Mjøsa;Femund;Røssvatn;1\nTom?;;x;y;3\n")
    task = QUIZ_TASK | {"prompt": "{question}", "choices": ["a", "b", "c"], "num_fewshot": 1}
    prompts, result = record_prompts(tmp_path, task, path, reply="2. Oslo")
    instruction = "Svar med nummeret til riktig alternativ.\nSvar:"
    assert prompts[0] == (
        f"Størst?\n1. Mjøsa\n2. Femund\n3. Røssvatn\n{instruction} 1\n\nHovedstad?\n1. Bergen\n2. Oslo\n{instruction}"
    )
    assert (result.scores, result.left_out) == ({"accuracy": 50}, {"empty_choice": 1})


def test_a_list_in_a_table_cell_keeps_every_choice_or_is_rejected(tmp_path):
    def read_choices(cell):
        path = tmp_path / "quiz.csv"
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([["question", "options", "label"], ["Hvor mange?", cell, "A"]])
        return next(
            choices.read_choice_rows(EvalTaskConfig(**QUIZ_TASK), find_single_file(str(path)), ["options"])
        ).choices

    for cell in ('["ingen", 1, "to"]', "['ingen', '1', 'to']", "['ingen' '1' 'to']"):
        assert read_choices(cell) == ("ingen", "1", "to")
    for cell in ("['ingen', 1, 'to']", "ingen"):
        with pytest.raises(UserError, match="expected a list such as"):
            read_choices(cell)


@pytest.mark.parametrize(
    ("row_labels", "task_labels", "expected"),
    [
        ("0 2", [], "x z"),
        ("1 3.0", [], "x z"),
        ("a C", [], "x z"),
        ("z y", [], "z y"),
        ("1 2", ["1", "2", "3"], "x y"),
        ("1 2", [], "could be an index from 0 or a number from 1"),
        ("A B D", [], "line 2: the label 'D' selects none of the 3 choices as a letter"),
        ("x y w", [], "line 2: the label 'w' selects none of the 3 choices as the text of a choice"),
    ],
)
def test_the_label_format_is_inferred_only_if_it_is_unambiguous(row_labels, task_labels, expected):
    task = EvalTaskConfig(**QUIZ_TASK, labels=task_labels)
    rows = [Row(f"line {index}", {}, label, "", choices=tuple("xyz")) for index, label in enumerate(row_labels.split())]
    if len(expected) == len("x z"):
        assert [row.target for row in choices.resolve_correct_choices(rows, task)] == expected.split()
        return
    with pytest.raises(UserError, match=re.escape(expected)):
        choices.resolve_correct_choices(rows, task)


@pytest.mark.parametrize(
    ("prediction", "references", "exact_match", "token_f1"),
    [
        ("«Bodø».", ["i Bodø", "bodø"], 100, 100),
        ("i Oslo i går", ["Bergen", "i Oslo"], 0, 200 / 3),
        ("A", ["a"], 100, 100),
        ("-", ["?"], 0, 0),
        ("", ["Oslo"], 0, 0),
    ],
)
def test_exact_match_and_token_f1_take_the_best_reference(prediction, references, exact_match, token_f1):
    metrics = build_metrics([{"prediction": prediction, "reference": references[0], "references": references}])
    assert (metrics["exact_match"].value, metrics["token_f1"].value) == pytest.approx((exact_match, token_f1))


def test_the_norquad_recipes_task_is_scored_against_every_answer(tmp_path):
    from norglm.config.loader import load_config
    from norglm.finetune.config import FinetuneRecipe

    task = load_config(FinetuneRecipe, "norquad", ["data=norquad.jsonl"]).task
    rows = [{"context": "Tekst", "question": "Hvor?", "answers": [{"text": "i Oslo"}, {"text": "Oslo"}]}]
    _, result = record_prompts(tmp_path, task.model_dump(), rows, reply="Oslo.")
    assert (result.scores["exact_match"], result.scores["token_f1"]) == (100, 100)
    assert SavedTask(task=task, longest_answer=1).matches_task(task.model_copy(update={"answer": "answers.0.text"}))
