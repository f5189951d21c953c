import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from norglm.cli.arguments import AsJson, Overrides, RecipeName

if TYPE_CHECKING:
    from norglm.hardware import Device

_LABEL_WIDTH = 12


def plan_pretraining(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    gpu_name: Annotated[
        str | None, typer.Option("--gpu", help="The device, such as A100-80G, H100 or cpu. By default plan.gpu.")
    ] = None,
    gpu_count: Annotated[
        int | None, typer.Option("--gpus", min=1, help="The number of devices. By default plan.gpus.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a pretraining run's size, memory, time and energy, and pick its settings. Needs no data and no GPU."""
    from norglm.config.loader import load_config
    from norglm.hardware import get_device_by_name
    from norglm.pretrain.config import PretrainRecipe
    from norglm.pretrain.plan import estimate_run, format_epochs
    from norglm.pretrain.preflight import open_corpus, resolve_dimensions

    recipe = load_config(PretrainRecipe, recipe_name, overrides or ())
    device = get_device_by_name(gpu_name or recipe.plan.gpu)
    world_size = gpu_count or (recipe.plan.gpus if device.is_gpu else 1)
    has_corpus = Path(recipe.data, "manifest.json").is_file()
    manifest, mixture = open_corpus(recipe) if has_corpus else (None, None)
    estimates = estimate_run(recipe, resolve_dimensions(recipe, manifest), mixture, device, world_size)
    if as_json:
        print(json.dumps(estimates, indent=2))
        return
    epochs_text = format_epochs(estimates["epochs"]) if has_corpus else f"There is no corpus in {recipe.data} yet"
    print(_format_estimates(estimates, device, epochs_text))


def _format_estimates(estimates: dict[str, Any], device: "Device", epochs_text: str) -> str:
    from norglm.energy.estimate import format_kwh
    from norglm.pretrain.plan import format_repetition_warning

    best = estimates["best"]
    repeated_sources = estimates["sources_over_four_epochs"]
    processor_name = device.name if device.is_gpu else "CPU core"
    memory_breakdown = ", ".join(f"{name} {gib:.1f}" for name, gib in estimates["memory_parts_gib"].items())
    tflops = estimates["assumed_tflops_per_processor"]
    text_by_label = {
        "Parameters": f"{estimates['parameters']:,}, with a vocabulary of {estimates['vocab_size']:,}",
        "Training": f"{estimates['tokens']:,} tokens in {estimates['steps']:,} steps",
        "Settings": ", ".join(
            f"{key}={value:g}" + (" (derived)" if key in estimates["derived_keys"] else "")
            for key, value in estimates["hyperparameters"].items()
        ),
        "Epochs": epochs_text,
        "Warning": format_repetition_warning(repeated_sources) if repeated_sources else None,
        "Hardware": f"{estimates['processors']} x {processor_name}, {estimates['precision']}",
        "Memory": f"{estimates['memory_gib']:.1f} of {estimates['device_memory_gib']:.0f} GiB ({memory_breakdown})",
        "Time": f"{estimates['hours']:,.2f} hours, assuming {tflops:.3g} TFLOP/s each",
        "Network": _format_communication(estimates),
        "Energy": format_kwh(estimates["kwh"]),
        "Fits": "Yes" if estimates["fits"] else f"No. {estimates['advice']}",
        "Best": f"{best['overrides']}, in {best['memory_gib']:.1f} GiB" if best else "No settings fit this hardware",
    }
    return "\n".join(f"{label:<{_LABEL_WIDTH}}{text}" for label, text in text_by_label.items() if text)


def _format_communication(estimates: dict[str, Any]) -> str | None:
    if not (communication := estimates["communication"]):
        return None
    scope = "within one node" if communication["nodes"] == 1 else f"between {communication['nodes']} nodes"
    return (
        f"{estimates['scaling_efficiency']:.0%} scaling efficiency: a step computes for "
        f"{estimates['step_compute_seconds']:.3g} s and waits for {communication['exposed_seconds']:.3g} s\n"
        f"{'':{_LABEL_WIDTH}}Each GPU sends {communication['gradient_bytes'] / 1e9:.3g} GB of gradients and "
        f"{communication['weight_bytes'] / 1e9:.3g} GB of weights a step, in {communication['total_seconds']:.3g} s, "
        f"assuming {communication['bandwidth'] / 1e9:.0f} GB/s {scope}"
    )
