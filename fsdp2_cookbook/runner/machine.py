"""Whether a recipe can run on this machine."""

import os
from functools import cache

from ..kit.errors import UserError
from ..kit.packages import check_packages
from .recipes import Recipe


@cache
def why_not_downloadable(model: str) -> str | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        return None
    try:
        hf_hub_download(model, "config.json", force_download=True)
    except Exception as error:
        return f"{model} cannot be downloaded ({type(error).__name__})"
    return None


def is_strict(reason: str) -> bool:
    """Whether a reason to skip is a failure, as in CI. An older torch never is."""
    return os.environ.get("STRICT") == "1" and "needs torch>=" not in reason


def why_not_installed(recipe: Recipe) -> str | None:
    try:
        check_packages(recipe.needs.requirements)
    except UserError as error:
        return str(error)
    return None


def why_not_runnable(recipe: Recipe) -> str | None:
    downloads = map(why_not_downloadable, recipe.needs.downloads)
    return why_not_installed(recipe) or next(filter(None, downloads), None)
