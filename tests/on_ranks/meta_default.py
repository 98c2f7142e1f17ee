"""Runs a script with meta as the default device whenever its train_step runs.

On a GPU, a tensor made without a device lands on the CPU and raises. So does this.
"""

import ast
import sys
from pathlib import Path

import torch

GUARDED = ("train_step", "evaluate", "batch_of", "initialise")
sys.argv = sys.argv[1:]
script = Path(sys.argv[0])
if script.stem == "train_your_model":  # its evaluate starts a DataLoader, on the host
    GUARDED = ("train_step", "compute_loss")
sys.path.insert(0, str(script.resolve().parent))


def on_meta(function):
    def guarded(*args, **kwargs):
        print(f"guarded {function.__name__}")
        with torch.device("meta"):
            return function(*args, **kwargs)

    return guarded


tree = ast.parse(script.read_text())
for node in tree.body:
    if isinstance(node, ast.FunctionDef) and node.name in GUARDED:
        node.decorator_list.append(ast.Name("on_meta", ast.Load()))
code = compile(ast.fix_missing_locations(tree), script, "exec")
exec(code, {"__name__": "__main__", "on_meta": on_meta})
