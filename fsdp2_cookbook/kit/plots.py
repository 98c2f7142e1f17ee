"""One look for every figure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import torch.distributed as dist
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
GREY = "#777777"


@contextmanager
def figure(path: str | Path, alt: str, columns: int = 1) -> Iterator[Any]:
    """Yield axes to draw on. Rank 0 then saves them as a PNG that carries ``alt``."""
    style: Any = {
        "axes.prop_cycle": matplotlib.rcsetup.cycler(color=PALETTE),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.titlelocation": "left",
        "axes.titlesize": 11,
        "font.size": 10,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style):
        canvas = Figure(figsize=(7.2, 3.8), dpi=200, layout="constrained")
        yield canvas.subplots(1, columns)
        if dist.get_rank() == 0:
            canvas.savefig(path, metadata={"Description": alt})
