"""The loader has no special cases for a stage's keys, so each config class must annotate its own fields."""

from norglm.config.base import Config, FieldMarker, Location
from norglm.config.fields import find_field, get_entry_class, get_replaced_names, has_marker, iterate_keys
from norglm.config.loader import load_config
from norglm.config.serialization import describe_changes
from norglm.config.stage import Stage
from norglm.pretrain.config import PretrainRecipe
from norglm.registry import STAGES
from norglm.slurm.config import ClusterConfig

CONFIG_CLASSES = {stage.value: spec.recipe_class for stage, spec in STAGES.items()} | {"site": ClusterConfig}
ALL_KEYS = {
    f"{name}: {key}": (config_class, key)
    for name, config_class in CONFIG_CLASSES.items()
    for key, _, _ in iterate_keys(config_class)
}


def find_marked_keys(marker):
    return {label for label, (config_class, key) in ALL_KEYS.items() if has_marker(config_class, key, marker)}


def test_secret_fields():
    sections = ["evaluate: endpoint", "translate: endpoint", "evaluate harms: toxicity.translator.endpoint"]
    sections.append("rlhf chat: reward.judge.endpoint")
    expected = {f"{section}.{name}" for section in sections for name in ("url", "key_variable")}
    assert find_marked_keys(FieldMarker.SECRET) == expected


def test_template_fields():
    expected = {"finetune: task.prompt", "rlhf: task.prompt"}
    expected.add("rlhf chat: reward.judge.rubric")
    expected |= {"evaluate: tasks.NAME.prompt", "evaluate: tasks.NAME.question"}
    expected |= {f"evaluate: multi_qa.{name}" for name in ("summary", "answer", "cot_summary", "cot_answer", "turn")}
    assert find_marked_keys(FieldMarker.TEMPLATE) == expected


def test_fields_that_allow_empty_values():
    expected = {"prepare: slurm.options", "site: options", "site: prepare.options"}
    assert find_marked_keys(FieldMarker.ALLOWS_EMPTY_VALUES) == expected


def test_fields_that_replace_another():
    replacements = {label: names for label, location in ALL_KEYS.items() if (names := get_replaced_names(*location))}
    assert replacements == {
        "pretrain: train.steps": ["tokens"],
        "pretrain: train.tokens": ["steps"],
        "pretrain: phases.NAME.from_step": ["from_tokens"],
        "pretrain: phases.NAME.from_tokens": ["from_step"],
        "pretrain: schedule.decay_share": ["decay_steps"],
        "pretrain: validation.batches": ["sequences"],
        "finetune: schedule.decay_share": ["decay_steps"],
        "dpo: schedule.decay_share": ["decay_steps"],
        "finetune: train.steps": ["tokens"],
        "finetune: train.epochs": ["steps"],
        "dpo: train.epochs": ["steps"],
        "dpo: train.steps": ["tokens"],
        "rlhf: sft.epochs": ["steps"],
        "rlhf: reward.epochs": ["steps"],
        "rlhf: rl.epochs": ["steps"],
        "rlhf chat: reward.epochs": ["steps"],
        "rlhf chat: reward.model": ["preferences"],
        "rlhf chat: reward.preferences": ["model"],
        "rlhf chat: rl.epochs": ["steps"],
    }


def test_sections_with_named_entries():
    labels = {label for label, location in ALL_KEYS.items() if get_entry_class(find_field(*location))}
    assert labels == {"prepare: sources", "pretrain: phases", "evaluate: tasks", "evaluate harms: models"}


def test_lists_of_locations():
    labels = {label for label, location in ALL_KEYS.items() if find_field(*location).annotation == list[Location]}
    assert labels == {
        "prepare: input",
        "prepare: sources.NAME.input",
        "prepare: decontaminate.against",
        "prepare: exclude_domains",
    }


def test_unknown_site_keys_refer_to_the_clusters_page():
    assert (Config.reference_page, ClusterConfig.reference_page) == ("docs/reference.md", "docs/clusters.md")


def test_every_top_level_stage_is_registered():
    assert set(STAGES) == {stage for stage in Stage if not stage.is_rlhf_step}


def test_changes_are_described_with_the_recipes_key_names():
    class StepRecipe(PretrainRecipe):
        def format_key(self, key):
            return key.replace("train.", "sft.")

    before = load_config(StepRecipe, "norgpt-tiny", ["train.steps=1"])
    after = load_config(StepRecipe, "norgpt-tiny", ["train.steps=2", "seed=1"])
    assert describe_changes(before, after, ["train"]) == ["sft.steps was 1 and is now 2"]
