"""Builds an intersphinx inventory of PyTorch's docs from torch_names.txt."""

import zlib
from collections.abc import Iterator
from pathlib import Path


def torch_names() -> Iterator[tuple[str, str, str]]:
    """Each listed name with its kind and the page that documents it."""
    page = ""
    for line in Path(__file__).with_name("torch_names.txt").read_text().splitlines():
        if line.startswith(" "):
            kind, name = line.split()
            yield name, kind, page.replace("NAME", name)
        elif not line.startswith("#"):
            page = line


def write_inventory(path: Path) -> Path:
    head = (
        "# Sphinx inventory version 2\n# Project: PyTorch\n# Version: stable\n# zlib\n"
    )
    rows = [f"{name} py:{kind} 1 {page}#$ -\n" for name, kind, page in torch_names()]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(head.encode() + zlib.compress("".join(rows).encode()))
    return path
