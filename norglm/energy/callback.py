"""Energy tracking for transformers' `Trainer` and its subclasses in TRL.

Example:
    from norglm.energy.callback import EnergyCallback

    trainer.add_callback(EnergyCallback())
"""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from norglm.energy.hook import track
from norglm.energy.records import TrainingProgress, get_progress_path

# A Trainer does not notify callbacks of an exception, so the next training in a directory closes the previous tracker.
_EXIT_STACKS: dict[Path, ExitStack] = {}


class EnergyCallback(TrainerCallback):
    """Writes an energy log in `out`, by default the Trainer's `output_dir`. `settings` are passed to `track`."""

    def __init__(self, out: str | Path | None = None, **settings: Any) -> None:
        self._output_directory = out
        self._settings = settings
        self._is_training = False
        self._metrics: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run_directory = Path(self._output_directory or args.output_dir).resolve()
        exit_stack = _EXIT_STACKS.setdefault(self._run_directory, ExitStack())
        exit_stack.close()
        self._last_event_time = time.monotonic()
        self._is_training = True
        self._micro_batch_size = state.train_batch_size
        # Progress from before the energy log was started is excluded from its throughput.
        progress = TrainingProgress.read_if_exists(get_progress_path(self._run_directory)) or TrainingProgress()
        self._untracked_steps = max(0, state.global_step - progress.steps)
        self._untracked_tokens = max(0, state.num_input_tokens_seen - progress.tokens)
        settings = {"gpus": None if args.device.type == "cuda" else ()} | self._settings
        # The clock stops at the last event, or a notebook would keep accumulating energy after a cell has failed.
        self._tracker = exit_stack.enter_context(
            track(self._run_directory, clock=lambda: self._last_event_time, **settings)
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_event_time = time.monotonic()
        steps = state.global_step - self._untracked_steps
        tokens = state.num_input_tokens_seen - self._untracked_tokens
        samples = steps * self._micro_batch_size * args.gradient_accumulation_steps * args.world_size
        self._metrics = self._tracker.reached(steps, samples, tokens)

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_event_time = time.monotonic()

    on_save = on_substep_end

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Only evaluation during training counts. A manual `evaluate` call may come hours after a crash.
        if control.should_evaluate:
            self._last_event_time = time.monotonic()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._is_training:
            state.log_history[-1] |= self._metrics

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_event_time = time.monotonic()
        self._is_training = False
        _EXIT_STACKS.pop(self._run_directory).close()
