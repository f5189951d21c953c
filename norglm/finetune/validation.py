"""Computes the validation loss, and a classifier's accuracy and macro F1."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from norglm.distributed.context import DistributedContext
from norglm.finetune.collator import MicroBatch
from norglm.finetune.dataset import TokenizedDataset
from norglm.metrics.scores import compute_macro_f1


@torch.no_grad()
def compute_validation_metrics(
    model: Any, micro_batches: Iterator[MicroBatch], class_count: int, distributed: DistributedContext
) -> dict[str, float]:
    """Return the metrics over the `micro_batches` of all ranks, whose weighted losses must sum to the mean loss."""
    model.eval()
    loss = torch.zeros((), device=distributed.device)
    confusion_matrix = torch.zeros(class_count * class_count, device=distributed.device)
    for micro_batch in micro_batches:
        micro_batch_loss, logits = micro_batch.compute_loss(model)
        loss += micro_batch_loss
        # A micro-batch with weight 0 is a placeholder.
        if logits is not None and micro_batch.class_labels is not None and micro_batch.loss_weight:
            cell_indices = class_count * micro_batch.class_labels + logits.argmax(1)
            confusion_matrix += torch.bincount(cell_indices, minlength=len(confusion_matrix))
    distributed.all_reduce_sum(loss)
    if not class_count:
        return {"val_loss": loss.item()}
    distributed.all_reduce_sum(confusion_matrix)
    return {"val_loss": loss.item()} | score_confusion_matrix(confusion_matrix.view(class_count, class_count), "val")


def score_majority_baseline(dataset: TokenizedDataset) -> dict[str, float]:
    """Return the validation scores of always predicting the most frequent training class, if the task has classes."""
    class_count = len(dataset.task.class_names)
    if not class_count:
        return {}
    majority_label = Counter(example.label for example in dataset.train).most_common(1)[0][0]
    confusion_matrix = torch.zeros(class_count, class_count)
    for label, count in Counter(example.label for example in dataset.validation).items():
        confusion_matrix[label, majority_label] = count
    return score_confusion_matrix(confusion_matrix, "majority")


def score_confusion_matrix(confusion_matrix: torch.Tensor, prefix: str) -> dict[str, float]:
    """Return accuracy and macro F1 in percent. `confusion_matrix` is indexed by true and then by predicted class."""
    correct_counts = confusion_matrix.diagonal()
    true_plus_predicted_counts = confusion_matrix.sum(0) + confusion_matrix.sum(1)
    return {
        f"{prefix}_accuracy": 100 * float(correct_counts.sum() / confusion_matrix.sum()),
        f"{prefix}_macro_f1": compute_macro_f1(torch.cat([correct_counts, true_plus_predicted_counts]).cpu().numpy()),
    }
