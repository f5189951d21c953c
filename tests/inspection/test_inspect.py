import json
import re
import shutil
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from norglm import api
from norglm.errors import UserError
from norglm.finetune.train import SupervisedModule
from norglm.inspection import document_ids
from norglm.inspection.document_ids import DocumentKey, find_document_ids
from norglm.inspection.result import Batch, FinetuneSequence, TextSegment
from norglm.io import files
from norglm.io.schemas import Manifest, Shard
from norglm.pretrain.dataloader import TrainingBatchLoader
from tests.corpus.support import make_article
from tests.finetune import test_chat
from tests.finetune.support import build_small_arguments, write_entailment_data, write_summarization_data
from tests.pretrain.support import read_metric_column
from tests.support import build_small_overrides, run_command


@pytest.mark.parametrize("shuffle", ["sequences", "documents"])
def test_a_pretraining_batch_is_the_one_that_was_trained_on(two_source_corpus, tmp_path, monkeypatch, shuffle):
    batches = {}
    load_batch = TrainingBatchLoader.load_batch
    monkeypatch.setattr(
        TrainingBatchLoader, "load_batch", lambda loader, step: batches.setdefault(step, load_batch(loader, step))
    )
    monkeypatch.chdir(two_source_corpus.parent)
    overrides = build_small_overrides(
        "data", tmp_path, f"shuffle={shuffle}", "architecture.context=200", "train.steps=3"
    )
    batch_before_training = api.inspect("norgpt-tiny", *overrides, step=3)
    api.pretrain("norgpt-tiny", *overrides)
    monkeypatch.chdir(tmp_path)  # `data` is no longer a valid relative path.
    batch = api.inspect(tmp_path, step=3)
    assert batch.sequences == batch_before_training.sequences
    assert [sequence.token_ids for sequence in batch.sequences] == batches[3].tolist()
    assert batch.loss == read_metric_column(tmp_path, "loss")[2]
    assert any(len(sequence.documents) > 1 for sequence in batch.sequences)

    tokenizer = Tokenizer.from_file(str(two_source_corpus / "tokenizer/tokenizer.json"))
    for sequence in batch.sequences:
        expected_ids = []
        for document in sequence.documents:
            seed = int(document.id.removeprefix("a"))
            assert sequence.source == ("news" if seed < 30 else "web")
            assert document.text.strip("\ufffd").removesuffix("<|endoftext|>") in make_article(seed)
            token_ids = [*tokenizer.encode(make_article(seed)).ids, tokenizer.token_to_id("<|endoftext|>")]
            expected_ids += token_ids[document.start : document.start + document.token_count]
        assert sequence.token_ids == expected_ids
    for arguments, step, message in [((), 4, "has 3 steps"), ((), 0, "from 1"), (["seed=1"], 1, "seed was 0")]:
        with pytest.raises(UserError, match=message):
            api.inspect(tmp_path, *arguments, step=step)


def test_a_corpus_without_documents_gives_no_ids_and_torch_is_not_imported(two_source_corpus, tmp_path):
    corpus = shutil.copytree(two_source_corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("news.parquet"))
    arguments = ["inspect", "norgpt-tiny", *build_small_overrides(corpus, tmp_path / "run"), "--json"]
    process = run_command([sys.executable, "-X", "importtime", "-m", "norglm", *arguments])
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "pyarrow" in modules
    assert not modules & {"torch", "transformers", "pandas"}
    batch = json.loads(process.stdout)
    has_id = {item["source"]: item["documents"][0]["id"] is not None for item in batch["sequences"]}
    assert has_id == {"news": False, "web": True}
    assert "Some ids are unknown" in batch["notes"][0]
    assert not (tmp_path / "run").exists()


def test_a_corpus_without_row_indices_gives_the_same_ids(two_source_corpus, tmp_path):
    corpus = shutil.copytree(two_source_corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("*.rows"))
    with mock.patch.object(document_ids, "_find_rows", side_effect=AssertionError):
        expected = api.inspect("norgpt-tiny", *build_small_overrides(two_source_corpus, tmp_path / "run"))
    assert api.inspect("norgpt-tiny", *build_small_overrides(corpus, tmp_path / "run")) == expected
    assert not expected.notes


def test_ids_are_found_across_languages_splits_and_row_groups(tmp_path):
    generator = np.random.default_rng(0)
    languages = ["nn"] * 7 + generator.choice(["nb", "nn", "se"], 93).tolist()
    draws = generator.random(100)
    (tmp_path / "documents/web/a").mkdir(parents=True)
    table = pa.table({"id": list(map(str, range(100))), "lang": languages, "draw": draws})
    pq.write_table(table, tmp_path / "documents/web/a/b.parquet", row_group_size=7)
    shards = {}
    expected_ids = {}
    for row_index, (language, draw) in enumerate(zip(languages, draws, strict=True)):
        split = "validation" if draw <= 0.2 else "train"
        shard = shards.setdefault((split, language), Shard(name="a/b", split=split, source="web", lang=language))
        if split == "train":
            expected_ids[DocumentKey("web", "a/b", language, shard.documents)] = str(row_index)
        shard.documents += 1
    manifest = Manifest.model_construct(shards=list(shards.values()))
    assert find_document_ids(tmp_path, manifest, expected_ids) == expected_ids
    manifest.shards[0].documents += 1
    assert find_document_ids(tmp_path, manifest, expected_ids) == {}


def test_a_finetuning_batch_marks_the_tokens_that_are_trained_on(get_base_model, tmp_path, monkeypatch, run_cli):
    data = write_summarization_data(tmp_path)
    run_directory = tmp_path / "run"
    arguments = build_small_arguments("lora-summarization", get_base_model("llama"), data, run_directory)
    batch = api.inspect(*arguments, "validation.benchmarks=norquad", "validation.tasks_path=missing", step=2)
    assert not run_directory.exists()
    rows = files.read_json_lines(data)
    for sequence in batch.sequences:
        prompt, answer = sequence.segments
        row = rows[int(sequence.source.rpartition(" ")[2]) - 1]
        assert (prompt.has_loss, answer.has_loss) == (False, True)
        assert answer.text.strip() == row["summary"].strip() + "</s>"

    targets = {}
    iterate_micro_batches = SupervisedModule.iterate_micro_batches

    def record_targets(module, step):
        micro_batches = list(iterate_micro_batches(module, step))
        targets[step] = [token_id for item in micro_batches for token_id in item.inputs["targets"].tolist()]
        return micro_batches

    monkeypatch.setattr(SupervisedModule, "iterate_micro_batches", record_targets)
    api.finetune(*arguments, "train.skip_steps=3")
    assert list(targets) == [1, 2, 4]
    marked_ids = [token_id for item in batch.sequences for token_id in np.array(item.token_ids)[item.loss_mask]]
    assert sorted(marked_ids) == sorted(targets[2])
    assert f"⟦{batch.sequences[0].segments[1].text}⟧" in run_cli("inspect", run_directory, "--step", 2).out
    files.write_json_lines(data, rows[1:])
    assert "does not give the examples" in run_cli("inspect", run_directory, expected_status=2).err


def test_a_conversation_has_loss_on_each_assistant_turn(get_base_model, tmp_path):
    batch = api.inspect(*test_chat.build_arguments(get_base_model("gpt2"), tmp_path))
    turn_counts = set()
    for sequence in batch.sequences:
        messages = test_chat.build_messages(int(sequence.source.rpartition(" ")[2]) - 1)
        replies = [message["content"] for message in messages if message["role"] == "assistant"]
        targets = [segment.text for segment in sequence.segments if segment.has_loss]
        assert [re.sub("<.*>", "", text) for text in targets] == replies
        assert messages[0]["content"] in sequence.segments[0].text
        turn_counts.add(len(replies))
    assert turn_counts == {1, 2}


def test_a_classification_batch_has_labels(get_base_model, tmp_path):
    data = write_entailment_data(tmp_path)
    batch = api.inspect(*build_small_arguments("entailment", get_base_model("bert"), data, tmp_path / "run"))
    assert not any(any(sequence.loss_mask) for sequence in batch.sequences)
    assert len({sequence.label for sequence in batch.sequences}) > 1
    assert f"class {batch.sequences[0].label}" in batch.format_text()


def test_control_characters_do_not_reach_the_terminal():
    segments = [TextSegment(text="a\x1b[2J\rb\nå", has_loss=False)]
    sequence = FinetuneSequence(
        source="x", segments=segments, label=None, is_truncated=False, token_ids=[], loss_mask=[]
    )
    assert Batch(step=1, total_steps=1, sequences=[sequence]).format_text().endswith("a\\x1b[2J\\rb\nå")
