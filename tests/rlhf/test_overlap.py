"""The evaluation splits exclude the ancestors' training data, and the best step belongs to the final history."""

import shutil

import pytest

from norglm.finetune import ancestry
from norglm.rlhf import best_weights
from norglm.rlhf.policy_module import PolicyModule
from norglm.tasks import overlap
from norglm.tasks.overlap import Overlap, TrainingExamples, compute_fingerprint
from tests.finetune.support import write_rows
from tests.rlhf.reference import build_cpu_context
from tests.rlhf.support import ROWS, load_rlhf_recipe, run_default_chain

FINGERPRINTS = [compute_fingerprint({"article": row["article"]}) for row in ROWS]


@pytest.fixture
def create_ancestor(get_finetuned_model, tmp_path):
    """A function that returns a model whose recorded training data is the first `trained_count` of ROWS."""

    def copy_model(trained_count):
        directory = shutil.copytree(get_finetuned_model("gpt2"), tmp_path / "ancestor")
        TrainingExamples().add_fingerprints(FINGERPRINTS[:trained_count]).write(directory / overlap.FILE_NAME)
        return directory

    return copy_model


def count_evaluation_overlap(splits, trained_count):
    """Return (trained articles, all articles) for the held-out split and for the validation split."""
    return [
        (sum(article.example_fingerprint in FINGERPRINTS[:trained_count] for article in split), len(split))
        for split in (splits.held_out, splits.validation)
    ]


@pytest.mark.parametrize(
    ("trained_count", "expected"),
    [(20, [(0, 6), (0, 4)]), (35, [(0, 3), (0, 2)]), (38, [(0, 2), (4, 4)]), (40, [(6, 6), (4, 4)])],
)
def test_evaluation_splits_use_unseen_articles_first(build_overrides, create_ancestor, trained_count, expected):
    splits = build_cpu_context(load_rlhf_recipe(build_overrides(f"model={create_ancestor(trained_count)}"))).splits
    assert count_evaluation_overlap(splits, trained_count) == expected
    assert sum(map(len, splits)) == len(ROWS)


def test_a_validation_file_is_divided_if_the_training_file_was_trained_on(build_overrides, create_ancestor, tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    write_rows(directory / "train.jsonl", ROWS[:28])
    write_rows(directory / "val.jsonl", ROWS[28:])
    context = build_cpu_context(load_rlhf_recipe(build_overrides(f"model={create_ancestor(30)}", f"data={directory}")))
    assert count_evaluation_overlap(context.splits, 30) == [(0, 5), (0, 5)]
    assert context.dataset.skipped_counts == {"trained_on": 2}


@pytest.mark.parametrize(("has_backups", "expected_step"), [(True, 1), (False, 2)])
def test_only_steps_of_the_final_history_can_be_best(
    build_overrides, create_ancestor, tmp_path, monkeypatch, has_backups, expected_step
):
    """Release 0.1.0 kept no backups, so its runs lose the weights of step 1."""
    save_if_best = PolicyModule._save_if_best

    def save_with_fixed_scores(module, step, score):
        save_if_best(module, step, [0.1, 0.5, 0.3, 0.9][step])
        if step == 3:
            raise RuntimeError("killed before the checkpoint")

    monkeypatch.setattr(PolicyModule, "_save_if_best", save_with_fixed_scores)
    ancestor = create_ancestor(35)
    overrides = build_overrides(f"model={ancestor}", "reward.steps=1")
    with pytest.raises(RuntimeError, match="killed"):
        run_default_chain([*overrides, "checkpoint.every=1"])
    assert best_weights.get_best_step(tmp_path / "run/rl") == 3

    if not has_backups:
        for path in tmp_path.glob("run/rl/best-*"):
            path.unlink()
    (ancestor / overlap.FILE_NAME).unlink()  # The run has its own snapshot.
    result = run_default_chain([*overrides, "rl.steps=2"])
    assert (result.best_step, result.caveats, result.overlap) == (expected_step, [], Overlap(is_complete=True))
    model = tmp_path / "run/model"
    assert ancestry.load_training_examples(str(model)).count_overlap(FINGERPRINTS).count == 35
    assert "None of the held-out articles" in (model / "README.md").read_text()

    # Without that file, as in a run of release 0.1.0, the training examples are derived from parts/.
    (model / overlap.FILE_NAME).unlink()
    derived_examples = ancestry.load_training_examples(str(model))
    assert derived_examples.count_overlap(FINGERPRINTS) == Overlap(count=35, is_complete=False)
