"""Runs the ``pycon`` blocks of the given pages as doctests, on every rank.

Each page starts with the process group joined and ``device`` set. On CPU ranks, a block
is left out from a comment that says "needs a GPU" to its end. On an older torch, so is
one that says "needs torch 2.13" or the like.
"""

import doctest
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from fsdp2_cookbook.kit.launch import launch
from fsdp2_cookbook.kit.ranks import show, start_ranks


def can_run(line: str, on_gpu: bool) -> bool:
    if lowest := re.search(r"#.*needs torch (\d+\.\d+)", line):
        return torch.__version__ >= lowest[1]  # a TorchVersion, which compares numbers
    return on_gpu or not re.search("#.*needs a GPU", line)


def pycon_only(page: str, on_gpu: bool) -> str:
    """Blank out every other line, so that a failure names the page's own line."""
    kept, inside = [], False
    for line in page.splitlines():
        fence = re.match(r"\s*```(\w*)", line)
        inside &= can_run(line, on_gpu)
        kept.append(line if inside and not fence else "")
        inside = fence[1] == "pycon" if fence else inside
    return "\n".join(kept)


def main() -> None:
    launch(ranks=2)
    device = start_ranks()
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for page in map(Path, sys.argv[1:]):
        text = pycon_only(page.read_text(encoding="utf-8"), device.type != "cpu")
        names = {"device": device}
        runner.run(
            doctest.DocTestParser().get_doctest(text, names, page.name, str(page), 0)
        )
    assert runner.tries and not runner.failures, f"{runner.failures} doctest(s) failed"
    show(f"{runner.tries} doctests passed on {device.type}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
