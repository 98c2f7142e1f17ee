"""Writes a page for each troubleshooting entry, and fills the pages that list them."""

from functools import cache
from typing import Any

from directives import Generated, fenced
from entry_page import as_text, entry_page, output
from gallery import write_if_changed
from sphinx.application import Sphinx
from sphinx.errors import ExtensionError

from fsdp2_cookbook.catalogue.entries import Entry, all_entries
from fsdp2_cookbook.catalogue.evidence import cut, main_stack, own_line
from fsdp2_cookbook.catalogue.hang_guide import guide_entries
from fsdp2_cookbook.catalogue.outcomes import (
    Runs,
    complaint_about,
    why_not_installed,
    why_out_of_date,
)
from fsdp2_cookbook.catalogue.runs import file_name, runs_of, standalone_script
from fsdp2_cookbook.runner.machine import is_strict

WRITTEN_BY_HAND = {"index", "finding_a_hang"}


@cache
def runs_for(entry: Entry) -> Runs | str:
    """The runs that an entry's page shows, or why there are none."""
    if reason := why_not_installed(entry) or why_out_of_date(entry):
        if is_strict(reason):
            raise ExtensionError(f"{entry.name}: {reason}")
        return reason
    runs = runs_of(entry)
    if complaint := complaint_about(entry, runs):
        raise ExtensionError(complaint)
    return runs


def write_pages(app: Sphinx) -> None:
    folder = app.srcdir / "troubleshooting"
    files = {}
    for entry in all_entries():
        files[folder / f"{entry.name}.md"] = entry_page(entry, runs_for(entry))
        for fixed in (False, True):
            path = folder / "downloads" / file_name(entry, fixed)
            files[path] = standalone_script(entry, fixed)
    for path in [*folder.glob("*.md"), *folder.glob("downloads/*.py")]:
        if path not in files and path.stem not in WRITTEN_BY_HAND:
            path.unlink()  # its entry is gone
    for path, text in files.items():
        write_if_changed(path, text.encode())


def row_of(entry: Entry) -> list[str]:
    link = f"[{as_text(entry.title)}]({entry.name})"
    if entry.symptom == "errors":
        message, _, cause = entry.title.rpartition(": ")
        note = " (needs a GPU)" * (not entry.runs)
        return [f"`{message}`", f"[{as_text(cause)}]({entry.name}){note}"]
    if not entry.runs:
        return [link, "Needs a GPU: not reproduced"]
    if isinstance(runs := runs_for(entry), str):
        return [link, "Not run in this build"]
    if entry.waits:
        functions = [f"`{own_line(entry, rank)}`" for rank in runs.wrong.ranks]
        return [link, " against ".join(functions)]
    assert runs.wrong.measured and runs.fixed.measured
    (label, wrong), (_, fixed) = runs.wrong.measured, runs.fixed.measured
    return [link, f"{as_text(label)}: **{wrong}** → {fixed}"]


class EntryTable(Generated):
    """``SYMPTOM CAPTION``: that symptom's entries, as a table and in the sidebar."""

    required_arguments = 2
    final_argument_whitespace = True

    def markdown(self) -> str:
        symptom, caption = self.arguments
        entries = [entry for entry in all_entries() if entry.symptom == symptom]
        entries.sort(key=lambda entry: entry.title.lower())
        head = {
            "errors": ["The message", "The cause"],
            "hangs": ["What you see", "Where the ranks wait"],
        }.get(symptom, ["What you see", "Measured: wrong → fixed"])
        rows = [head, ["---", "---"], *map(row_of, entries)]
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        items = [f"{short_title(entry)} <{entry.name}>" for entry in entries]
        tree = f":hidden:\n:caption: {caption}\n\n" + "\n".join(items)
        return fenced("{container} entries", table) + fenced("{toctree}", tree)


def short_title(entry: Entry) -> str:
    return entry.title.rpartition(": ")[2] if entry.symptom == "errors" else entry.title


class HangTool(Generated):
    """``stacks`` or ``detail``: what each rank of a hung job printed with that tool."""

    required_arguments = 1

    def markdown(self) -> str:
        tool = self.arguments[0]
        entry = guide_entries()[tool]
        if isinstance(runs := runs_for(entry), str):
            return f"Not run in this build: {runs}"
        text = ""
        for index, rank in enumerate(runs.wrong.ranks):
            shown = main_stack(rank) if tool == "stacks" else cut(rank.error, 190)
            text += output(f"Rank {index}, at {own_line(entry, rank)}", shown)
        origin = (
            f"From {entry.ranks} CPU ranks over gloo ({runs.cpu}), with torch "
            f"{runs.versions['torch']}."
        )
        return text + fenced("{container} provenance", origin)


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("builder-inited", write_pages)
    app.add_directive("entry-table", EntryTable)
    app.add_directive("hang-tool", HangTool)
    app.add_css_file("troubleshooting.css")
    return {"parallel_read_safe": True}
