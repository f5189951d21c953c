from norglm.cli.arguments import Overrides, RecipeName


def download_recipe_inputs(recipe_name: RecipeName, overrides: Overrides = None) -> None:
    """Download the models and data that a recipe names, so that it can run on a node with no network."""
    from norglm.registry import load_any_recipe

    recipe = load_any_recipe(recipe_name, overrides or ())

    from norglm.installation.downloads import download_resources

    downloads = download_resources(recipe)
    if not downloads:
        print("The recipe names nothing to download.")
        return
    for key, name in downloads.items():
        print(f"{key}: {name}")
    print("On a node with no network, set HF_HUB_OFFLINE=1.")
