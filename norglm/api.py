"""Each stage as one function, for scripts, notebooks and the command line. docs/python.md has examples.

A function takes a recipe's name or path, then any `"key=value"` overrides as on the command line, then settings by
keyword. A section is a dict: `train={"steps": 60}`. Invalid input raises `norglm.errors.UserError`. A run that was
asked to save and stop raises `norglm.errors.Stopped`, and the same call resumes it. Under a launcher, every process
must make the call.

Each stage is imported after its recipe is loaded, so that a mistyped key is reported without waiting for torch.
"""

import os
import runpy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FunctionType
from typing import TYPE_CHECKING, Any, Literal, overload

from norglm.config.loader import get_bundled_directory, load_config, read_stage
from norglm.config.stage import Stage
from norglm.corpus.config import CorpusRecipe
from norglm.dpo.config import DpoRecipe
from norglm.energy.report import EnergyReport
from norglm.errors import UserError
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.evaluate.nlebench.config import NlebenchRecipe
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.export.options import ExportFormat, ExportPrecision
from norglm.finetune.config import FinetuneRecipe
from norglm.io.schemas import Manifest
from norglm.pretrain.config import PretrainRecipe
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.rlhf.config import RlhfRecipe
from norglm.run.lineage import resolve_lineage
from norglm.translate.config import TranslateRecipe

if TYPE_CHECKING:
    from norglm.dpo.result import DpoResult
    from norglm.evaluate.harms.result import HarmsResult
    from norglm.evaluate.nlebench.result import NlebenchResult
    from norglm.evaluate.noreval.result import NorevalResult
    from norglm.finetune.result import FinetuneResult
    from norglm.inference.chat import ChatSession
    from norglm.inspection.result import Batch
    from norglm.pretrain.result import PretrainResult
    from norglm.rlhf.result import ChatRlhfResult, RlhfResult
    from norglm.sweep.result import SweepResult
    from norglm.translate.result import TranslateResult

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@contextmanager
def _restore_local_rank() -> Iterator[None]:
    """Unset the LOCAL_RANK that a stage sets for DeepSpeed. The caller's own Trainer would wait for other ranks."""
    was_set = "LOCAL_RANK" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("LOCAL_RANK", None)


@overload
def prepare(
    recipe: str | Path = "corpus", /, *overrides: str, until: Literal["shards"] = "shards", **settings: Any
) -> Manifest: ...


@overload
def prepare(
    recipe: str | Path = "corpus", /, *overrides: str, until: Literal["filter", "tokenizer"], **settings: Any
) -> Manifest | None: ...


def prepare(
    recipe: str | Path = "corpus",
    /,
    *overrides: str,
    until: Literal["filter", "tokenizer", "shards"] = "shards",
    **settings: Any,
) -> Manifest | None:
    """Turn raw text into clean documents, a tokenizer and token shards.

    `until` is the last step to run. Only the last one, `shards`, writes a manifest.
    """
    loaded_recipe = load_config(CorpusRecipe, recipe, overrides, **settings)
    from norglm.corpus.stage import prepare_corpus

    return prepare_corpus(loaded_recipe, until)


@_restore_local_rank()
def pretrain(recipe: str | Path, /, *overrides: str, **settings: Any) -> "PretrainResult":
    """Train a model on a prepared corpus, from scratch or from `model`, and write it to `out/model`."""
    loaded_recipe = load_config(PretrainRecipe, recipe, overrides, **settings)
    from norglm.pretrain.stage import run_pretraining

    return run_pretraining(loaded_recipe)


@_restore_local_rank()
def finetune(recipe: str | Path, /, *overrides: str, **settings: Any) -> "FinetuneResult":
    """Fine-tune a model on a task, with LoRA by default."""
    loaded_recipe = load_config(FinetuneRecipe, recipe, overrides, **settings)
    from norglm.finetune.stage import run_finetuning

    return run_finetuning(loaded_recipe)


@_restore_local_rank()
def dpo(recipe: str | Path = "dpo", /, *overrides: str, **settings: Any) -> "DpoResult":
    """Train a model on preference pairs with DPO, with LoRA by default."""
    loaded_recipe = load_config(DpoRecipe, recipe, overrides, **settings)
    from norglm.dpo.stage import run_dpo

    return run_dpo(loaded_recipe)


@_restore_local_rank()
def rlhf(
    recipe: str | Path = "rlhf_summ", /, *overrides: str, chain: Callable[..., Any] | None = None, **settings: Any
) -> "RlhfResult":
    """Fine-tune a summariser, train a reward model, optimise against it and compare. `chain` replaces those steps."""
    if read_stage(recipe) == Stage.RLHF_CHAT:
        raise UserError(f"{recipe} is a recipe for chat. Run it with `norglm rlhf` or `api.rlhf_chat`.")
    loaded_recipe = load_config(RlhfRecipe, recipe, overrides, **settings)
    from norglm.rlhf.stage import run_rlhf

    if chain is None:
        chain = runpy.run_path(str(get_bundled_directory("recipes") / "rlhf_summ.py"))["chain"]
    return run_rlhf(loaded_recipe, chain)


@_restore_local_rank()
def rlhf_chat(recipe: str | Path = "rlhf_chat", /, *overrides: str, **settings: Any) -> "ChatRlhfResult":
    """Optimise a chat model's replies for a weighted sum of rewards. `reward={"function": f}` takes a function."""
    reward = settings.get("reward")
    if isinstance(reward, dict) and isinstance(function := reward.get("function"), FunctionType):
        settings["reward"] = reward | {"function": f"{function.__module__}:{function.__qualname__}"}
    loaded_recipe = load_config(ChatRlhfRecipe, recipe, overrides, **settings)
    from norglm.rlhf.chat.stage import run_chat_rlhf

    return run_chat_rlhf(loaded_recipe)


@_restore_local_rank()
def evaluate(recipe: str | Path = "nlebench", /, *overrides: str, **settings: Any) -> "NlebenchResult":
    """Score a model on NLEBench's tasks, or on your own."""
    loaded_recipe = load_config(NlebenchRecipe, recipe, overrides, **settings)
    from norglm.evaluate.nlebench.stage import run_evaluation

    return run_evaluation(loaded_recipe)


@_restore_local_rank()
def evaluate_noreval(recipe: str | Path = "noreval", /, *overrides: str, **settings: Any) -> "NorevalResult":
    """Score a model on NorEval, or on other tasks of lm-evaluation-harness."""
    loaded_recipe = load_config(NorevalRecipe, recipe, overrides, **settings)
    from norglm.evaluate.noreval.stage import run_evaluation

    return run_evaluation(loaded_recipe)


@_restore_local_rank()
def audit(recipe: str | Path = "harms", /, *overrides: str, **settings: Any) -> "HarmsResult":
    """Probe models for bias and toxicity."""
    loaded_recipe = load_config(HarmsRecipe, recipe, overrides, **settings)
    from norglm.evaluate.harms.stage import run_audit

    return run_audit(loaded_recipe)


@_restore_local_rank()
def translate(recipe: str | Path = "translate", /, *overrides: str, **settings: Any) -> "TranslateResult":
    """Translate columns of a dataset, sentence by sentence."""
    loaded_recipe = load_config(TranslateRecipe, recipe, overrides, **settings)
    from norglm.translate.stage import run_translation

    return run_translation(loaded_recipe)


@_restore_local_rank()
def sweep(
    recipe: str | Path,
    /,
    *overrides: str,
    grid: Mapping[str, Iterable[Any]],
    site: str | Path | None = None,
    metric: str | None = None,
    wait: bool = True,
    **settings: Any,
) -> "SweepResult":
    """Train every combination of the values in `grid`, such as `{"optimizer.lr": [1e-3, 2e-3]}`, and rank the runs.

    With `site`, each run is a Slurm job, and `wait` is whether to wait for the jobs. `metric` is a field of the result.
    """
    from norglm.sweep.runner import run_sweep

    return run_sweep(recipe, overrides, settings, grid, site, metric, wait)


def inspect(run_or_recipe: str | Path, /, *overrides: str, step: int = 1, **settings: Any) -> "Batch":
    """Return the decoded batch of `step` in a pretraining or fine-tuning run, or in a recipe before any training."""
    from norglm.inspection.batch import load_batch

    return load_batch(run_or_recipe, step, overrides, settings)


def export(
    run: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    format: ExportFormat | None = None,
    steps: Sequence[int] = (),
    precision: ExportPrecision | None = None,
    base_model: str | Path | None = None,
) -> Path:
    """Write a run's model, or the mean of its checkpoints `steps`, as a Hugging Face directory or a GGUF file.

    `run` may also be a model or adapter directory, or a list of branches to average. Return the path of the output.
    """
    from norglm.export.dispatch import export_model

    output_path = Path(out).expanduser() if out else None
    base_location = str(base_model) if base_model else None
    paths = [Path(path).expanduser() for path in ([run] if isinstance(run, str | Path) else run)]
    return export_model(paths, output_path, format, steps, precision, base_location)


def publish(model: str | Path, repo_id: str, *, public: bool = False, base_model: str | None = None) -> str:
    """Upload a run's model, a model or adapter directory or a GGUF file to the hub. Return the repository's URL."""
    from norglm.export.hub import publish_model

    return publish_model(Path(model).expanduser(), repo_id, public, base_model)


def chat(
    model: str | Path,
    *,
    system: str = "",
    max_tokens: int = 512,
    temperature: float = 0.7,
    top_p: float = 0.9,
    seed: int = 0,
) -> "ChatSession":
    """Load a chat model, and return a conversation with it. Its `send_message` returns each reply."""
    from norglm.models.path_resolution import resolve_model_path

    location = resolve_model_path(str(model))
    from norglm.inference.chat import ChatSession
    from norglm.inference.generation import SamplingConfig

    return ChatSession(location, SamplingConfig(max_tokens, temperature, top_p, seed), system)


def energy(*runs: str | Path, lineage: bool = False) -> EnergyReport:
    """Return the time, throughput and energy of `runs`. `lineage` adds their ancestors."""
    return resolve_lineage(list(map(Path, runs)), include_ancestors=lineage).build_energy_report()


def report(*runs: str | Path, out: str | Path = "report.html", assets: str | Path | None = None) -> Path:
    """Write one HTML page on `runs` and their ancestors. Each figure and table is also written to `assets`."""
    from norglm.report.page import write_report

    return write_report(runs, out, assets)
