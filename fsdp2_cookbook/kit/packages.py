"""Says in one line which package is missing."""

from collections.abc import Sequence
from importlib import metadata

from packaging.requirements import Requirement

from .errors import UserError


def check_packages(requirements: Sequence[str], user: str = "this recipe") -> None:
    for wanted in map(Requirement, requirements):
        found = next(iter(metadata.distributions(name=wanted.name)), None)
        version = found.version if found else "none"
        release = version.split("a")[0].split(".dev")[0]  # 2.11.0a0 counts as 2.11.0
        if not found or not wanted.specifier.contains(release, prereleases=True):
            advice = f"Run: pip install '{wanted}'"
            raise UserError(f"{user} needs {wanted} (found: {version}). {advice}")
