"""What a run of an entry came to, and whether that is what the entry declares."""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ..kit.errors import UserError
from ..kit.packages import check_packages
from .entries import Entry, on_one_line


@dataclass(frozen=True)
class Rank:
    status: int | None
    output: str
    error: str = ""  # the exception that ended it
    traceback: str = ""
    lines: Sequence[str] = ()  # where it raised or waited, outermost first
    inside: Sequence[str] = ()  # the functions on that stack that are not its own


@dataclass(frozen=True)
class Run:
    hung: bool
    ranks: list[Rank]

    @property
    def ok(self) -> bool:
        return all(rank.status == 0 for rank in self.ranks)

    @property
    def text(self) -> str:
        return "".join(rank.output + rank.traceback for rank in self.ranks)

    @property
    def measured(self) -> tuple[str, str] | None:
        """The label and the figure that the script reported last."""
        found = re.findall(r"(?m)^(.+): ([-+.,e\d]+|nan|inf)$", self.ranks[0].output)
        return found[-1] if found else None


@dataclass(frozen=True)
class Runs:
    torch: str  # its version
    wrong: Run
    fixed: Run


def why_not_installed(entry: Entry) -> str | None:
    """A library that is missing, or a torch older than the entry holds for."""
    if entry.needs_glibc and platform.libc_ver()[0] != "glibc":
        return "this entry needs Linux's glibc"
    lowest = [f"torch{s}" for s in SpecifierSet(entry.torch) if s.operator == ">="]
    try:
        check_packages([*lowest, *entry.packages], user="this entry")
    except UserError as error:
        return str(error)
    return None


def why_out_of_date(entry: Entry) -> str | None:
    found = Version(metadata.version("torch")).base_version
    if SpecifierSet(entry.torch).contains(found):
        return None
    return f"it is declared for torch{entry.torch}, and this is torch {found}"


def holds(bound: str, run: Run) -> bool:
    """Whether the figure is within ``"< 1e-4"``, say. NaN is above every bound."""
    if not run.measured:
        return False
    (side, limit), value = bound.split(), float(run.measured[1].replace(",", ""))
    return {"<": value < float(limit), ">": not value <= float(limit)}[side]


def is_mended(entry: Entry, runs: Runs) -> bool:
    """Whether these runs were on a torch that no longer has the fault."""
    found = Version(runs.torch).release
    return bool(entry.mended_in) and found >= Version(entry.mended_in).release


def unmet_by_wrong(entry: Entry, runs: Runs) -> str | None:
    run = runs.wrong
    if not entry.runs or is_mended(entry, runs):
        return None if run.ok else "run to its end here"
    if entry.message:
        raised = not run.ok and re.search(entry.message, on_one_line(run.text))
        return None if raised else f"fail with {entry.message!r}"
    if entry.waits:
        places = zip(entry.waits, run.ranks, strict=True)
        there = all(code in " ".join(rank.lines) for code, rank in places)
        return None if run.hung and there else f"hang at {entry.waits}"
    if not re.search(entry.warning, on_one_line(run.text)):
        return f"warn {entry.warning!r}"
    return None if run.ok and holds(entry.wrong, run) else f"measure {entry.wrong}"


def unmet_by_fixed(entry: Entry, run: Run) -> str | None:
    if not run.ok:
        return "run to its end"
    for warning in re.findall(r"Warning: .*", run.text):
        if not (entry.warning and re.search(entry.warning, warning)):
            return "give no warning"
    return None if holds(entry.fixed, run) else f"measure {entry.fixed}"


def account_of(run: Run) -> str:
    endings = ["hung" if run.hung else f"status {rank.status}" for rank in run.ranks]
    return "\n".join(
        f"rank {index}: {ending} {' > '.join(rank.lines)}\n{rank.output}{rank.error}"
        for index, (ending, rank) in enumerate(zip(endings, run.ranks, strict=True))
    )


def complaint_about(entry: Entry, runs: Runs) -> str | None:
    where = f"{entry.name}, on torch {runs.torch}"
    if unmet := unmet_by_wrong(entry, runs):
        return (
            f"{where}: the wrong version should {unmet}, and does not. If an upgrade "
            f"has made the entry obsolete, change or remove it.\n"
            f"{account_of(runs.wrong)}"
        )
    if unmet := unmet_by_fixed(entry, runs.fixed):
        return f"{where}: the fixed version should {unmet}.\n{account_of(runs.fixed)}"
    return None
