"""Context extension from 128 to 512 tokens: the validation loss by position, against the unextended model."""

import sys
import tempfile

from benchmarks import inputs
from norglm import api
from tests import support

_BASE_MODEL = ["architecture.width=64", "architecture.context=128"]
_LONG_CONTEXT = ["architecture.context=512", "train.batch_size=4"]
_SHORT_CONTEXT = ["architecture.context=128", "train.batch_size=16"]  # As many tokens per step.
_ORIGINAL_ROPE = "rope.theta=10000"
_EXTENSIONS = {"same theta": _ORIGINAL_ROPE, "theta 100,000": "rope.theta=1e5", "yarn": "rope.scaling=yarn"}
# One step at this learning rate is below the resolution of fp32 weights, so the run only validates.
_VALIDATE_ONLY = ["train.steps=1", "optimizer.lr=1e-12", "schedule.final_lr=0"]


def add_options(parser):
    parser.add_argument("--base-tokens", type=int, default=1_000_000)
    parser.add_argument("--extension-tokens", type=int, default=100_000)
    parser.add_argument("--lr", type=float, default=1e-3, help="the learning rate of continued pretraining")
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(arguments):
    with tempfile.TemporaryDirectory() as directory:
        corpus = arguments.input or support.REVIEWS_GLOB
        if not inputs.is_prepared_corpus(corpus):
            corpus = inputs.prepare_corpus_with_gpt2_tokenizer(corpus, directory, 2048)

        def run_recipe(recipe_name, run_name, *overrides):
            settings = [f"data={corpus}", f"out={directory}/{run_name}", f"seed={arguments.seed}", "precision=fp32"]
            result = api.pretrain(recipe_name, *settings, "compile=false", "validation.every=1e9", *overrides)
            print(run_name, result.val_loss_by_position, file=sys.stderr)
            return result.val_loss_by_position

        def run_long_context(run_name, parent_name, *overrides):
            settings = [f"model={directory}/{parent_name}", *_LONG_CONTEXT, "validation.batches=64"]
            return run_recipe("continue", run_name, *settings, *overrides)

        training = [f"train.tokens={arguments.extension_tokens}", f"optimizer.lr={arguments.lr}"]
        run_recipe("norqwen-tiny", "base", *_BASE_MODEL, f"train.tokens={arguments.base_tokens}")
        losses = {"unextended": run_long_context("unextended", "base", _ORIGINAL_ROPE, *_VALIDATE_ONLY)}
        # This control separates the effect of the extension from that of the additional tokens.
        run_recipe("continue", "short", f"model={directory}/base", *_SHORT_CONTEXT, *training)
        losses["continued at 128"] = run_long_context("control", "short", _ORIGINAL_ROPE, *_VALIDATE_ONLY)
        for index, (name, override) in enumerate(_EXTENSIONS.items()):
            losses[name] = run_long_context(f"extension-{index}", "base", override, *training)
    return {"loss_by_position": losses}


def format_results(results):
    return "\n".join(
        f"{name}: " + ", ".join(f"{loss:.3f} at {positions}" for positions, loss in losses.items())
        for name, losses in results["loss_by_position"].items()
    )
