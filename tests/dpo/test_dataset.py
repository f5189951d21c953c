"""Reading, encoding and splitting preference pairs."""

import csv
import json
import shutil

import pytest

from norglm.dpo.encoding import split_pair
from norglm.errors import UserError
from norglm.tasks.config import TASK_FILE, SavedTask, Task
from norglm.tasks.overlap import FILE_NAME, TrainingExamples
from tests.dpo.support import TEXT_ROWS, build_cpu_job, convert_to_messages, find_text_rows, load_dpo_recipe
from tests.finetune.support import write_rows


@pytest.fixture
def build_job(build_overrides):
    return lambda *overrides, **options: build_cpu_job(load_dpo_recipe(build_overrides(*overrides, **options)))


def decode_pairs(job):
    return [tuple(job.base_model.tokenizer.decode(ids.tolist()) for ids in split_pair(pair)) for pair in job.pairs]


def test_every_layout_gives_the_same_tokens(build_job, tmp_path):
    def convert_layout(index, row):
        messages = convert_to_messages(row)
        conversations = {name: messages["prompt"] + messages[name] for name in ("chosen", "rejected")}
        sharegpt_turns = {name: {"from": "gpt", "value": row[name]} for name in ("chosen", "rejected")}
        layouts = [conversations, messages, row | conversations, row | sharegpt_turns, row | {"annotator": "a"}]
        return layouts[index % len(layouts)]

    expected = build_job().dataset.compute_fingerprint()
    rows = [convert_layout(index, row) for index, row in enumerate(TEXT_ROWS)]
    assert build_job(rows=rows).dataset.compute_fingerprint() == expected

    with (tmp_path / "table.csv").open("w", newline="") as file:
        cells = [[json.dumps(convert_to_messages(row)["prompt"]), row["chosen"], row["rejected"]] for row in TEXT_ROWS]
        csv.writer(file).writerows([["Prompt", "beste", "rejected"], *cells])
    assert build_job(f"data={file.name}", "task.columns.chosen=beste").dataset.compute_fingerprint() == expected


def test_unusable_rows_are_counted_and_located(build_job):
    row = TEXT_ROWS[0]
    messages = convert_to_messages(row)
    invalid_rows = {
        "identical": row | {"rejected": row["chosen"] + " "},
        "empty_rejected": row | {"rejected": None},
        "empty_prompt": row | {"prompt": ""},
        "too_long": row | {"chosen": "æ ø å " * 200},
        "no_assistant_turn": row | {"chosen": messages["prompt"]},
        "different_prompts": messages | {"chosen": messages["prompt"] + messages["chosen"]},
        "turn_order": messages | {"prompt": messages["prompt"] + messages["chosen"]},
        "invalid_json": row | {"chosen": repr(messages["chosen"])},
        "invalid_record": [],
    }
    dataset = build_job(rows=[*TEXT_ROWS, *invalid_rows.values()]).dataset
    assert dataset.counts.left_out == dict.fromkeys(invalid_rows, 1)
    assert dataset.counts.read == len(TEXT_ROWS) + len(invalid_rows)
    locations = {row.reason: row.location.rpartition(", ")[2] for row in dataset.skipped_rows}
    assert locations == {reason: f"line {number}" for number, reason in enumerate(invalid_rows, start=25)}

    with pytest.raises(UserError, match="25 of 49 rows would be skipped"):
        build_job(rows=TEXT_ROWS + 25 * [invalid_rows["identical"]])
    with pytest.raises(UserError, match=r"no column rejected.*task\.columns\.rejected=COLUMN"):
        build_job(rows=[{"prompt": "Hei", "chosen": "Hei"}])


def test_both_completions_lose_the_same_turns_and_special_token_text_stays_text(build_job):
    turns = [("system", "Svar kort."), *[("user", "Første spørsmål"), ("assistant", "Første svar")] * 4]
    prompt = [{"role": role, "content": content} for role, content in [*turns, ("user", "Siste")]]
    row = {"prompt": prompt, "chosen": "Ja </s>", "rejected": "Nei takk. " * 8 + "Nei"}
    job = build_job("task.max_tokens=150", rows=[*TEXT_ROWS, row])
    ((pair, texts),) = [item for item in zip(job.pairs, decode_pairs(job), strict=True) if item[0].is_truncated]
    prompt_ids, chosen_ids, rejected_ids = split_pair(pair)
    assert texts[0].startswith("<s>system\nSvar kort.</s><s>user\n")
    assert texts[0].endswith("<s>user\nSiste</s><s>assistant\n")
    assert texts[1:] == ("Ja </s></s>", row["rejected"] + "</s>")
    assert chosen_ids.tolist().count(job.base_model.tokenizer.eos_token_id) == 1
    assert len(prompt_ids) + len(rejected_ids) <= 150


def test_text_gets_the_template_that_the_model_was_fine_tuned_with(build_job, get_base_model, tmp_path):
    row = TEXT_ROWS[0]
    completions = (f" {row['chosen']}</s>", f" {row['rejected']}</s>")
    assert (row["prompt"], *completions) in decode_pairs(build_job("task.format=text"))
    rows = list(map(convert_to_messages, TEXT_ROWS))
    with pytest.raises(UserError, match=r"line 1: it has messages.*task\.format=chat"):
        build_job("task.format=text", rows=rows)
    pair_texts = decode_pairs(build_job(model=get_base_model("gpt2"), rows=rows))
    prompt = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
    assert (prompt, f"{row['chosen']}<|im_end|>", f"{row['rejected']}<|im_end|>") in pair_texts

    model = shutil.copytree(get_base_model("gpt2"), tmp_path / "summarizer")
    saved_task = SavedTask(task=Task(prompt="Tekst: {article} Kort:", answer="summary"), longest_answer=9)
    saved_task.write(model / TASK_FILE)
    job = build_job(model=model)
    assert (f"Tekst: {row['prompt']} Kort:", *completions) in decode_pairs(job)
    assert job.build_saved_task().task.prompt == saved_task.task.prompt


def test_no_held_out_prompt_is_trained_on_by_the_run_or_an_ancestor(build_job, chat_model, tmp_path):
    variants = [row | {"prompt": row["prompt"].upper().replace(" ", "  "), "rejected": "Nei"} for row in TEXT_ROWS]
    dataset = build_job(rows=TEXT_ROWS + variants).dataset
    held_out_prompts = {row["prompt"] for row in find_text_rows(dataset.validation)}
    assert len(dataset.validation) == 2 * len(held_out_prompts) == 10
    assert held_out_prompts.isdisjoint(row["prompt"] for row in find_text_rows(dataset.train))

    dataset = build_job(f"validation.data={write_rows(tmp_path / 'held-out.jsonl', variants[:3])}").dataset
    assert find_text_rows(dataset.train) == TEXT_ROWS[3:]
    assert dataset.counts.left_out == {"in_validation": 3}

    model = shutil.copytree(chat_model, tmp_path / "descendant")
    ancestor_examples = TrainingExamples().add_fingerprints(pair.fingerprint for pair in build_job().dataset.validation)
    ancestor_examples.write(model / FILE_NAME)
    assert not any(ancestor_examples.contains(pair.fingerprint) for pair in build_job(model=model).dataset.validation)
