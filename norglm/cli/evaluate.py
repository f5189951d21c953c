from norglm.cli.arguments import AsJson, LocalRank, Overrides, RecipeName, print_result


def evaluate_model(
    recipe_name: RecipeName, overrides: Overrides = None, as_json: AsJson = False, local_rank: LocalRank = 0
) -> None:
    """Evaluate a model. RECIPE is noreval, nlebench, harms, or one that extends them. The same command resumes it."""
    from norglm import api
    from norglm.config.loader import read_stage
    from norglm.config.stage import Stage
    from norglm.evaluate.harms.report import format_summary

    stage = read_stage(recipe_name)
    if stage == Stage.EVALUATE_HARMS:
        audit_result = api.audit(recipe_name, *overrides or ())
        print_result(audit_result, format_summary(audit_result), as_json)
    else:
        evaluate = api.evaluate_noreval if stage == Stage.EVALUATE_NOREVAL else api.evaluate
        result = evaluate(recipe_name, *overrides or ())
        print_result(result, result.format_summary(), as_json)
