"""The API page and the links to PyTorch's docs, against the pinned torch."""

import inspect
import pkgutil
import re

import pytest
import torch
from support import ROOT
from torch.distributed import fsdp
from torch.distributed.fsdp import FSDPModule, _fully_shard

PINNED = re.search(r"(?m)^torch==(.*)", (ROOT / "requirements.txt").read_text())[1]
PAGE = (ROOT / "source/api.md").read_text()
ROWS = re.findall(r"(?m)^\| \{\w+\}`~[\w.]+\.(\w+)` \|.+\| (\w*) \| (.+) \|$", PAGE)
METHODS = {name for name in vars(FSDPModule) if not name.startswith("_")}

pytestmark = pytest.mark.skipif(
    torch.__version__.partition("+")[0] != PINNED,
    reason="they describe the pinned torch",
)


def test_the_page_has_each_public_name_once():
    assert sorted(name for name, _, _ in ROWS) == sorted(
        {*_fully_shard.__all__, *METHODS}
    )
    assert f"in torch {PINNED.rpartition('.')[0]}," in PAGE


def test_what_it_says_of_recursion():
    for name, recurses, _ in ROWS:
        if name in METHODS:
            option = inspect.signature(getattr(FSDPModule, name)).parameters.get(
                "recurse"
            )
            assert (recurses == "yes") == bool(option and option.default), name


def test_what_it_links_to_really_shows_the_name():
    for name, _, shown in ROWS:
        for target in re.findall(r"\((.+?)\)", shown):
            examples = PAGE.partition("## Small examples")[2]
            text = examples if target[0] == "#" else (ROOT / f"{target}.py").read_text()
            code = [line for line in text.splitlines() if not line.startswith("#")]
            assert any(name in line for line in code), f"{target} lacks {name}"


def test_the_fsdp1_page_has_each_name_with_a_before_and_an_after():
    wrapper = fsdp.FullyShardedDataParallel
    names = {
        *inspect.signature(wrapper).parameters,
        *(name for name in vars(wrapper) if not name.startswith("_")),
        *inspect.signature(fsdp.MixedPrecision).parameters,
        *fsdp.ShardingStrategy.__members__,
    }
    _, *parts = re.split(r"(?m)^### `(\w+)`", (ROOT / "source/fsdp1.md").read_text())
    entries = dict(zip(parts[::2], parts[1::2], strict=True))
    assert not names - entries.keys()
    assert all(
        ">>> # FSDP1" in text and ">>> # FSDP2" in text for text in entries.values()
    )


def test_linked_torch_names_exist(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "source/_ext")
    from torch_links import torch_names

    assert all(pkgutil.resolve_name(name) for name, _, _ in torch_names())
