"""Turns what follows ``--data`` into files: folders, globs and datasets too."""

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError, in_brief
from ..packages import check_packages
from ..run.lock import LOCK_NAME
from .records import RECORD_SUFFIXES, format_of

DATA_SUFFIXES = (*RECORD_SUFFIXES, ".txt", ".text", ".md", ".rst")
OTHER_FORMATS = (".zip", ".zst", ".bz2", ".xz", ".tar", ".pdf", ".xlsx", ".docx")
DATASET_NAME = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)((?::[\w.-]+){0,2})")


def find_data(given: Sequence[str], splits: Sequence[str]) -> list[Path]:
    """In the order given, then by name. A dataset gives the first of ``splits``."""
    files = [file for name in given for file in files_named(name, splits)]
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Save the data to one.")
        if format_of(file) in OTHER_FORMATS:
            kinds = "text, JSON, CSV or Parquet, gzipped or not"
            raise UserError(
                f"{file}: cannot read {format_of(file)} files. Use {kinds}."
            )
    return files


def files_named(name: str, splits: Sequence[str]) -> list[Path]:
    path = Path(name).expanduser()
    if path.exists():
        return files_below(path, splits) if path.is_dir() else [path]
    if matches := sorted(glob.glob(str(path), recursive=True)):
        paths = [Path(match) for match in matches]
        if "**" in name:  # which matches the folders and also what they hold
            paths = [path for path in paths if not path.is_dir()]
        return [file for path in paths for file in files_named(str(path), splits)]
    hub = DATASET_NAME.fullmatch(name)
    if hub and not Path(hub[1]).exists() and format_of(path) not in DATA_SUFFIXES:
        return download_dataset(f"{hub[1]}/{hub[2]}", hub[3].split(":")[1:], splits)
    raise UserError(f"{name}: no such file, folder or match")


def choose_split(name: object, present: Sequence[str], wanted: Sequence[str]) -> str:
    for split in wanted:
        if split in present:
            return split
    raise UserError(f"{name} has no {' or '.join(wanted)} split: {', '.join(present)}")


def files_below(folder: Path, splits: Sequence[str]) -> list[Path]:
    try:  # the two layouts of save_to_disk
        if (index := folder / "dataset_dict.json").is_file():
            present = json.loads(index.read_bytes())["splits"]
            return files_below(folder / choose_split(folder, present, splits), splits)
        if (folder / "dataset_info.json").is_file():
            parts = json.loads((index := folder / "state.json").read_bytes())
            return [folder / part["filename"] for part in parts["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{index} is damaged ({error!r})") from error
    found: list[Path] = []
    skipped: list[Path] = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        if LOCK_NAME in names:  # a run's own files are not its data
            names, folders[:] = [], []
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        for path in (Path(parent, name) for name in names if name[0] != "."):
            is_note = path.name.lower().startswith(("readme", "license", "licence"))
            is_data = format_of(path) in DATA_SUFFIXES and not is_note
            (found if is_data else skipped).append(path)
    if not found:
        raise UserError(f"{folder} holds no {', '.join(DATA_SUFFIXES)} file")
    if skipped:
        print(f"warning: left out {len(skipped):,} file(s), such as {min(skipped)}")
    return sorted(found)


def download_dataset(name: str, parts: list[str], splits: Sequence[str]) -> list[Path]:
    """``parts`` is empty, a split, or a configuration and a split."""
    check_packages(["datasets"], f"{name} is no file, and looking for it on the hub")
    import datasets

    try:
        loaded = datasets.load_dataset(name, *parts[:-1])
    except Exception as error:  # the hub's client has no common base for its errors
        reason = in_brief(error)
        raise UserError(
            f"{name} is no file or folder, and the hub did not serve it: {reason}"
        ) from error
    split = choose_split(name, list(loaded), parts[-1:] or splits)
    return [Path(file["filename"]) for file in loaded[split].cache_files]
