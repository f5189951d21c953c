"""Orders the runs of a training stage by validation loss, within groups that have the same validation data."""

import math
from dataclasses import dataclass

from norglm.config.stage import Stage
from norglm.report.runs import RunReader, select_runs
from norglm.run.comparison import group_by_validation_data

STAGE_TITLES = {
    Stage.PRETRAIN: "Pretraining",
    Stage.FINETUNE: "Fine-tuning",
    Stage.DPO: "DPO",
    Stage.RLHF_REWARD: "Reward model",
}


@dataclass(frozen=True)
class StageRanking:
    title: str
    groups: list[list[RunReader]]
    """The runs of each validation set, by ascending loss and with the unfinished ones last."""

    @property
    def runs(self) -> list[RunReader]:
        """All runs in the order of their colours: the best of each group, then the second of each, and so on."""
        return [group[index] for index in range(len(self.groups[0])) for group in self.groups if index < len(group)]


def rank_runs(runs: list[RunReader]) -> list[StageRanking]:
    """Return the ranking of each training stage that has runs."""
    rankings = []
    for stage, title in STAGE_TITLES.items():
        stage_runs = {run.name: run for run in select_runs(runs, stage)}
        name_groups = group_by_validation_data({name: run.directory for name, run in stage_runs.items()})
        groups = [sorted((stage_runs[name] for name in names), key=_get_sort_key) for names in name_groups]
        if groups:
            rankings.append(StageRanking(title, groups))
    return rankings


def list_final_losses(group: list[RunReader]) -> list[float]:
    return [run.final_loss for run in group if run.final_loss is not None]


def _get_sort_key(run: RunReader) -> tuple[bool, float]:
    loss = run.get_latest_value("val_loss")
    return run.final_loss is None, math.inf if loss is None else loss
