"""The registry of stages: for each, its recipe class, its check before a Slurm submission, and how a sweep runs it.

The functions import their stage when called, so that loading a recipe does not import torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from norglm.config.base import Recipe
from norglm.config.loader import load_config, read_stage
from norglm.config.stage import Stage
from norglm.corpus.config import CorpusRecipe
from norglm.dpo.config import DpoRecipe
from norglm.dpo.result import DpoResult
from norglm.errors import UserError
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.result import FinetuneResult
from norglm.io.schemas import TrainingResult
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.result import PretrainResult
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.config import RlhfRecipe
from norglm.run.config import RunRecipe
from norglm.run.wandb_sync import check_wandb_installed
from norglm.slurm.client import check_container
from norglm.slurm.config import ClusterConfig
from norglm.translate.config import TranslateRecipe


@dataclass(frozen=True)
class TrainingSpec:
    run: Callable[[Any], TrainingResult]
    result_class: type[TrainingResult]
    default_metric: str = "val_loss"
    """The field of the result by which a sweep ranks its runs."""


@dataclass(frozen=True)
class StageSpec:
    recipe_class: type[Recipe]
    check_submission: Callable[[Any, ClusterConfig], None] | None = None
    """Raises `UserError` for a recipe that would fail on the site. None if `norglm submit` does not take the stage."""
    train: TrainingSpec | None = None
    """None if `norglm sweep` does not take the stage."""


def _run_pretraining(recipe: PretrainRecipe) -> TrainingResult:
    from norglm.pretrain.stage import run_pretraining

    return run_pretraining(recipe)


def _run_finetuning(recipe: FinetuneRecipe) -> TrainingResult:
    from norglm.finetune.stage import run_finetuning

    return run_finetuning(recipe)


def _check_pretraining(recipe: PretrainRecipe, site: ClusterConfig) -> None:
    from norglm.pretrain.preflight import check_submission

    check_submission(recipe, site)


def _check_finetuning(recipe: FinetuneRecipe, site: ClusterConfig) -> None:
    from norglm.finetune.preflight import check_submission

    check_submission(recipe, site)


def _run_dpo(recipe: DpoRecipe) -> TrainingResult:
    from norglm.dpo.stage import run_dpo

    return run_dpo(recipe)


def _check_dpo(recipe: DpoRecipe, site: ClusterConfig) -> None:
    from norglm.dpo.preflight import check_submission

    check_submission(recipe, site)


def _check_rlhf(recipe: RlhfRecipe, site: ClusterConfig) -> None:
    from norglm.rlhf.preflight import check_submission

    check_submission(recipe, site)


def _check_chat_rlhf(recipe: ChatRlhfRecipe, site: ClusterConfig) -> None:
    from norglm.rlhf.chat.preflight import check_submission

    check_submission(recipe, site)


def _check_evaluation(recipe: NlebenchRecipe, site: ClusterConfig) -> None:
    from norglm.evaluate.nlebench.preflight import check_submission

    check_submission(recipe, site)


def _check_audit(recipe: HarmsRecipe, site: ClusterConfig) -> None:
    from norglm.evaluate.harms.preflight import check_submission

    check_submission(recipe, site)


def _check_noreval(recipe: NorevalRecipe, site: ClusterConfig) -> None:
    from norglm.evaluate.noreval.preflight import check_submission

    check_submission(recipe, site)


STAGES = {
    Stage.PREPARE: StageSpec(CorpusRecipe),
    Stage.PRETRAIN: StageSpec(PretrainRecipe, _check_pretraining, TrainingSpec(_run_pretraining, PretrainResult)),
    Stage.FINETUNE: StageSpec(FinetuneRecipe, _check_finetuning, TrainingSpec(_run_finetuning, FinetuneResult)),
    Stage.DPO: StageSpec(DpoRecipe, _check_dpo, TrainingSpec(_run_dpo, DpoResult, "preference_accuracy")),
    Stage.RLHF: StageSpec(RlhfRecipe, _check_rlhf),
    Stage.RLHF_CHAT: StageSpec(ChatRlhfRecipe, _check_chat_rlhf),
    Stage.EVALUATE: StageSpec(NlebenchRecipe, _check_evaluation),
    Stage.EVALUATE_HARMS: StageSpec(HarmsRecipe, _check_audit),
    Stage.EVALUATE_NOREVAL: StageSpec(NorevalRecipe, _check_noreval),
    Stage.TRANSLATE: StageSpec(TranslateRecipe),
}


def load_any_recipe(name: str | Path, overrides: Sequence[str] = (), /, **settings: Any) -> Recipe:
    """Load a recipe into the class that its `stage` key selects."""
    stage_name = read_stage(name)
    for stage, spec in STAGES.items():
        if stage == stage_name:
            return load_config(spec.recipe_class, name, overrides, **settings)
    raise UserError(f"{name} should have a `stage`, one of: {', '.join(STAGES)}.")


def check_job(recipe: RunRecipe, site: ClusterConfig) -> None:
    """Reject now what would otherwise fail on `site`, after a day in the queue."""
    check_submission = STAGES[recipe.stage].check_submission
    assert check_submission
    recipe.check_world_size(site.world_size)
    check_container(site)
    check_wandb_installed(recipe.wandb)
    check_submission(recipe, site)


def pin_inputs(recipe: Recipe) -> None:
    """Keep the inputs that another run may delete before this one starts: the checkpoint that a branch starts from."""
    if isinstance(recipe, PretrainRecipe):
        from norglm.pretrain.branch import snapshot_parent

        snapshot_parent(recipe)
