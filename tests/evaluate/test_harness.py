"""An exported model runs in lm-evaluation-harness, and gets the same log-likelihoods there."""

import pytest

from norglm.pretrain.stage import run_pretraining
from tests.evaluate.support import ARTICLES, build_small_arguments, evaluate_arguments, get_column, read_run_predictions
from tests.finetune.support import write_rows
from tests.support import load_small_recipe

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_harness_gives_the_same_log_likelihoods(corpus, tmp_path, family):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    architecture = [f"architecture.family={family}", "architecture.context=256", "architecture.width=24"]
    run_pretraining(load_small_recipe(corpus, tmp_path / "trained", *architecture))
    data = write_rows(tmp_path / "data.jsonl", [row | {"article": row["article"].strip()} for row in ARTICLES[:12]])
    task = {
        "task": "summaries",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "Artikkel:\n{{article}}\n\nSammendrag:",
        "doc_to_target": " {{summary}}",
        "metric_list": [{"metric": "acc"}],
    }
    harness_result = simple_evaluate(
        "hf",
        {"pretrained": str(tmp_path / "trained/model")},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),  # Indexing the built-in tasks takes seconds.
        device="cpu",
        batch_size=4,
    )
    expected = [sample["filtered_resps"][0][0] for sample in harness_result["samples"]["summaries"]]

    evaluate_arguments(build_small_arguments(tmp_path / "trained", tmp_path, f"data={data}"))
    records = read_run_predictions(tmp_path / "run", "summarization")
    assert get_column(records, "log_likelihood") == pytest.approx(expected, rel=1e-5)
