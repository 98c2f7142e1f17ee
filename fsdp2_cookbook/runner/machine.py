"""What this machine has, and whether a recipe can run on it."""

import os
import platform
import re
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from ..kit.errors import UserError
from ..kit.launch import check_packages, usable_cores
from .recipes import Recipe


def cpu_description() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    return f"{found[1] if found else platform.machine()}, {usable_cores()} cores"


@cache
def gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def versions_for(recipe: Recipe) -> dict[str, str]:
    names = [Requirement(text).name for text in recipe.needs.requirements]
    versions = {name: metadata.version(name) for name in names}
    return versions | {"Python": platform.python_version()}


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
