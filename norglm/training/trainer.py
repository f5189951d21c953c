"""The training loop of pretraining, fine-tuning, the reward model and RL."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np
import torch

from norglm.distributed.context import start_watchdog
from norglm.distributed.job import ActiveRun
from norglm.distributed.out_of_memory import share_out_of_memory
from norglm.errors import UserError
from norglm.io.schemas import Divergence
from norglm.run import metrics_log
from norglm.run.stop_controller import StopReason
from norglm.training.checkpoint.manager import CheckpointManager
from norglm.training.engine import Engine
from norglm.training.job import TrainingJob
from norglm.training.lr_scheduler import compute_learning_rate
from norglm.training.metrics_processor import MetricsProcessor, TrainingPlan
from norglm.training.train_module import TrainModule


class Trainer:
    """Owns the step loop, validation, checkpoints and stopping. Every rank constructs one and calls `train`.

    With `shares_out_of_memory`, an out-of-memory error on any rank in `module.on_train_start` or in the first step
    raises `SharedOutOfMemoryError` on all ranks, so that the caller can retry with smaller micro-batches.
    `score_benchmarks` returns further metrics at each validation.
    """

    def __init__(
        self,
        run: ActiveRun,
        job: TrainingJob,
        engine: Engine,
        module: TrainModule,
        plan: TrainingPlan,
        shares_out_of_memory: bool = False,
        score_benchmarks: Callable[[], dict[str, float]] = dict,
    ) -> None:
        self.run = run
        self.job = job
        self.engine = engine
        self.module = module
        self.plan = plan
        self.shares_out_of_memory = shares_out_of_memory
        self.score_benchmarks = score_benchmarks
        self.checkpoints = CheckpointManager(job, engine.optimizer)
        self.metrics = MetricsProcessor(job, plan)
        self.validation_interval = job.recipe.validation.every or min(1000, math.ceil(plan.total_steps / 5))
        # Between log steps the host runs ahead of the GPU. A CPU gains nothing from that.
        self.log_interval = job.recipe.log_every or (10 if job.device.is_gpu else 1)
        self._validation_metrics: dict[str, float] = {}
        if job.recipe.train.list_skipped_ranges(plan.total_steps) == [range(1, plan.total_steps + 1)]:
            raise UserError(f"train.skip_steps covers all {plan.total_steps:,} steps. Shorten its range.")

    def train(self) -> dict[str, float]:
        """Resume or initialise the run, take its remaining steps, and return the metrics for its result.

        Raises `Stopped`, after saving a checkpoint, if a stop was requested.
        """
        distributed = self.job.distributed
        step = self.restore_state()
        with ExitStack() as resources, ExitStack() as first_step_guard:
            if self.shares_out_of_memory:
                first_step_guard.enter_context(share_out_of_memory(distributed))
            self.module.on_train_start(step)
            self.run.on_state_restored()
            resources.enter_context(self.metrics.start_logging(step))
            resources.enter_context(closing(self.checkpoints))
            reset_watchdog = resources.enter_context(start_watchdog(distributed, self.job.recipe.stop.timeout))
            try:
                while step < self.plan.total_steps and not self.module.should_stop_early():
                    step += 1
                    reset_watchdog()
                    loss = None if self.job.recipe.train.is_skipped(step) else self.train_step(step)
                    first_step_guard.close()
                    self.end_step(step, loss)
            except UserError:
                self.checkpoints.finish_pending_save()  # Every rank is here, and an earlier step may be nearly saved.
                raise
            first_step_guard.close()
            return {
                "steps": step,
                "skipped_steps": step - int(self.engine.optimizer.update_count),
                "tokens": self.metrics.count_trained_tokens(step),
                **(self._validation_metrics or self.validate(step)),
                **distributed.run_on_main_process(self.metrics.summarize_throughput),
            }

    def restore_state(self) -> int:
        """Load the newest checkpoint, or else the initial weights, and return the number of completed steps."""
        completed_steps = self.checkpoints.load_latest_checkpoint()
        if not completed_steps:
            self.module.initialize_weights()
        self.engine.copy_master_weights_to_model()
        self.job.distributed.run_on_main_process(self._rewind_logs, completed_steps)
        return completed_steps

    def _rewind_logs(self, completed_steps: int) -> None:
        metrics_log.rewind_metrics(self.job.run_directory, completed_steps)
        Divergence.get_path(self.job.run_directory).unlink(missing_ok=True)

    def train_step(self, step: int) -> torch.Tensor:
        """Update the weights once. Return this rank's loss on the device, without waiting for it."""
        micro_batches = list(self.module.iterate_micro_batches(step))
        # Dropout then depends on the step alone, so a checkpoint needs no generator state.
        seed_sequence = np.random.SeedSequence([self.job.recipe.seed, step, self.job.distributed.rank])
        torch.manual_seed(int(seed_sequence.generate_state(1)[0]))
        self.engine.train()
        self.engine.optimizer.begin_step(self._get_learning_rate(step), step <= self.plan.embedding_only_steps)
        losses = []
        for count, micro_batch in enumerate(micro_batches, 1):
            loss = self.module.compute_loss(micro_batch)
            self.engine.backward(loss, is_last_micro_batch=count == len(micro_batches))
            losses.append(loss.detach())
        self.engine.step()
        return self.engine.reduce_losses(losses)

    def end_step(self, step: int, loss: torch.Tensor | None) -> None:
        """Log, validate, save and stop, where each is due. The last step taken is always saved.

        `loss` is None for a step in `train.skip_steps`.
        """
        distributed = self.job.distributed
        stop_controller = self.run.stop_controller
        if loss is None:
            self.metrics.record_skipped_step(step)
        else:
            step_metrics = {"lr": self._get_learning_rate(step), **self.module.compute_step_metrics()}
            self.metrics.record_step(step, loss, self.engine.optimizer.grad_norm, step_metrics)

        local_stop_reason = stop_controller.get_stop_reason(check_stop_file=distributed.is_main_process)
        stop_reason, is_writing = distributed.all_reduce_max(local_stop_reason, self.checkpoints.is_writing)
        is_last_step = step == self.plan.total_steps or self.module.should_stop_early()
        is_exiting = is_last_step or stop_reason != StopReason.NONE
        should_validate = step % self.validation_interval == 0 or is_last_step
        should_save = self.job.recipe.checkpoint.is_due(step) or is_exiting
        if not (should_validate or should_save or step % self.log_interval == 0):
            return

        self.metrics.fetch_from_device()
        if not is_writing:
            self.checkpoints.finish_pending_save()
        self._validation_metrics = self.validate(step) if should_validate else {}
        # The metrics are written first, so that no checkpoint is ahead of them.
        self.metrics.write_records(self._validation_metrics, self.checkpoints.pop_blocked_seconds(), fsync=should_save)
        if should_save:
            self.checkpoints.save_checkpoint(step, wait=is_exiting)
        if is_exiting and not is_last_step:
            raise stop_controller.acknowledge_stop(StopReason(stop_reason), f"step {step:,}")
        self.metrics.reset_timer()

    def validate(self, step: int) -> dict[str, float]:
        metrics = self.module.validate(step)
        self.engine.eval()
        return metrics | self.score_benchmarks()

    def _get_learning_rate(self, step: int) -> float:
        recipe = self.job.recipe
        return compute_learning_rate(step, self.plan.total_steps, recipe.optimizer.lr, recipe.schedule)
