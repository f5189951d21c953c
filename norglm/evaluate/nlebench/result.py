"""The `result.json` of an NLEBench evaluation."""

from norglm.energy.estimate import format_kwh
from norglm.evaluate.result import TaskScores
from norglm.io.schemas import RunResult


class TaskResult(TaskScores):
    model: str
    method: str


class NlebenchResult(RunResult):
    tasks: dict[str, TaskResult]

    def format_summary(self) -> str:
        lines = []
        for name, task in self.tasks.items():
            lines.append(f"{name}: {task.model} on {task.data}, by {task.method}")
            lines += task.format_lines()
        lines.append(f"Intervals are 95%. Estimated energy: {format_kwh(self.kwh)}")
        return "\n".join(lines)
