"""What ``fsdp2-cookbook list`` and ``copy`` do and say."""

from pathlib import Path

from .recipes import all_recipes, find_recipe
from .standalone import copy_recipe


def list_recipes() -> None:
    recipes = all_recipes()
    width = max(len(recipe.name) for recipe in recipes)
    for recipe in recipes:
        print(f"{recipe.name:{width}}  {recipe.purpose}")


def copy(name: str, folder: Path, force: bool) -> None:
    recipe = find_recipe(name)
    script = copy_recipe(recipe, folder.expanduser(), force)
    beside = (
        ", and beside it kit/, a README and cluster scripts"
        if recipe.has_kit_folder
        else ""
    )
    print(f"Wrote {script}{beside}")
