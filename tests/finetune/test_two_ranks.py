"""Fine-tuning on two CPU ranks under `accelerate launch`."""

import json
from pathlib import Path

import pytest

from tests.finetune import support
from tests.finetune.support import check_against_reference_loop, load_finetune_recipe, read_result, run_arguments
from tests.pretrain.support import read_metric_column, rewind_run
from tests.support import run_on_two_ranks


def read_world_size(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())["hardware"]["world_size"]


def test_uneven_shards_match_the_reference_and_resume_on_one_rank(build_summarization_arguments):
    """Seven examples in micro-batches of one leave a rank with an empty micro-batch."""
    overrides = ["zero.stage=3", "train.batch_size=7", "train.micro_batch=1", "checkpoint.every=2"]
    arguments = build_summarization_arguments(*overrides, model_type="llama")
    recipe = load_finetune_recipe(arguments)
    assert json.loads(run_on_two_ranks("launch/finetune.py", [*arguments, "--json"]).stdout)["steps"] == 4
    assert read_world_size(recipe.out) == 2
    check_against_reference_loop(recipe)
    rewind_run(Path(recipe.out), 2)
    run_arguments([*arguments, "zero.stage=2"])
    check_against_reference_loop(recipe)


@pytest.mark.slow
def test_out_of_memory_retries_and_a_classifier_match_one_rank(
    build_summarization_arguments, build_classification_arguments, tmp_path
):
    """The cases share one launch, since starting the ranks takes longer than training.

    Only one rank runs out of memory. Under ZeRO 3, or with DeepSpeed's buckets, the other is then inside a collective.
    """
    retry_cases = [
        {
            "arguments": build_summarization_arguments(override, run_name=f"run-{index}"),
            "limits": limits,
            "phase": phase,
        }
        for index, (override, limits, phase) in enumerate(
            [
                ("zero.stage=2", [8, 2], "forward"),
                ("method=full", [2, 8], "backward"),
                ("zero.stage=3", [8, 2], "forward"),
                ("zero.stage=3", [2, 8], "backward"),
            ]
        )
    ]
    classifier_arguments = build_classification_arguments("method=lora", "zero.stage=3", run_name="two-ranks")
    classifier_case = {"arguments": classifier_arguments, "limits": [8, 8], "phase": "forward"}
    (tmp_path / "cases.json").write_text(json.dumps([*retry_cases, classifier_case]))
    run_on_two_ranks("tests/memory_limit.py", [tmp_path / "cases.json"])

    for case in retry_cases:
        recipe = load_finetune_recipe(case["arguments"])
        assert support.read_micro_batch_size(recipe.out) == 2
        check_against_reference_loop(recipe)

    expected = run_arguments(build_classification_arguments("method=lora", run_name="one-rank"))
    actual = load_finetune_recipe(classifier_arguments)
    assert read_world_size(actual.out) == 2
    assert read_metric_column(actual.out, "loss") == pytest.approx(read_metric_column(expected.out, "loss"), rel=1e-4)
    for key in ("val_accuracy", "val_macro_f1"):
        assert read_result(actual.out)[key] == read_result(expected.out)[key]
    support.check_exported_models(actual)
