def build_noreval_arguments(harness_inputs, model, output_directory, *overrides):
    """Return the arguments of `norglm evaluate`, for the synthetic tasks that have NorEval's metadata."""
    return [
        "noreval",
        f"model={model}",
        f"tasks_path={harness_inputs / 'tasks'}",
        f"data_path={harness_inputs / 'data'}",
        f"out={output_directory}",
        "only=[understanding, knowledge]",
        "precision=fp32",
        *overrides,
    ]
