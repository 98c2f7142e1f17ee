"""Writes files so that a kill or a power cut leaves the old state or the new."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def rename_durably(partial: Path, path: Path) -> None:
    for part in (*(partial.iterdir() if partial.is_dir() else ()), partial):
        flush_to_disk(part)
    partial.replace(path)
    flush_to_disk(path.parent)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_text(text)
        rename_durably(partial, path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise OSError(f"could not write {path}: {error.strerror}") from error


def write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(content, indent=2, default=str) + "\n")


def replace_folder(partial: Path, folder: Path) -> None:
    """Put ``partial`` in place. What the user added to the old folder moves over."""
    old = folder.with_suffix(".old")
    if folder.exists():
        move_additions(old, folder)  # after a kill, the last call is not finished
        folder.rename(old)
    rename_durably(partial, folder)
    move_additions(old, folder)


def move_additions(old: Path, folder: Path) -> None:
    if old.exists():
        for path in list(old.iterdir()):
            is_weights = path.match("model*.safetensors*")
            if not is_weights and not (folder / path.name).exists():
                path.rename(folder / path.name)
        shutil.rmtree(old)
