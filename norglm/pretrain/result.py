"""`result.json`: the final metrics of a pretraining run."""

from collections.abc import Mapping
from typing import Self

from norglm.io.schemas import TrainingResult
from norglm.pretrain import position_loss


class PretrainResult(TrainingResult):
    val_bpb: float
    val_bpb_by_source: dict[str, float]
    val_bpb_by_language: dict[str, float] = {}
    val_loss_by_position: dict[str, float] = {}
    mfu: float

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float], parameter_count: int) -> Self:
        """Build the result from the return value of `Trainer.train`."""

        def select_metrics(prefix: str) -> dict[str, float]:
            return {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}

        return cls.model_validate(
            {
                **metrics,
                "val_bpb_by_source": select_metrics("val_bpb/"),
                "val_bpb_by_language": select_metrics("val_bpb_language/"),
                "val_loss_by_position": select_metrics(position_loss.METRIC_PREFIX),
                "parameters": parameter_count,
            }
        )
