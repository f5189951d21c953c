from norglm.cli.arguments import AsJson, LocalRank, RecipeAndOverrides, print_result, split_recipe_arguments


def translate_dataset(arguments: RecipeAndOverrides = None, as_json: AsJson = False, local_rank: LocalRank = 0) -> None:
    """Translate columns of a dataset, sentence by sentence. The same command resumes the run."""
    from norglm import api
    from norglm.translate.result import FAILED_SENTENCES_COLUMN

    recipe_name, overrides = split_recipe_arguments(arguments, "translate")
    result = api.translate(recipe_name, *overrides)
    lines = [f"{path}: {row_count:,} rows" for path, row_count in result.rows.items()]
    lines.append(
        f"{result.failed_sentences:,} sentences came out empty or unfinished. "
        f"The column {FAILED_SENTENCES_COLUMN} counts them for each row."
    )
    print_result(result, "\n".join(lines), as_json)
