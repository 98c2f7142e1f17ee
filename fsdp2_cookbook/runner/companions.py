"""The README and the cluster scripts that go with a pipeline's copy."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from ..recipe_files import PACKAGE

# A wheel carries the scripts inside the package; a checkout has them with the pages.
SCRIPTS = next(
    p for p in (PACKAGE / "scripts", PACKAGE.parent / "source/scripts") if p.is_dir()
)
FOLDERS = {
    "kit": "starting ranks, flags and error messages",
    "kit/run": "the run's folder, checkpoints, metrics and the export",
    "kit/text": "from your files to batches of tokens",
    "kit/hf": "Hugging Face models: loading, loss, LoRA, chat templates, export",
}
WHERE_TO_CHANGE = {
    "train_your_model": (
        "`build_model` in the script; then delete the example, `kit/diffusion.py`",
        "`compute_loss` in the script",
        "`build_datasets` in the script",
    ),
    "pretrain": (
        "`--size`, or the architecture in `kit/text/llama.py`",
        "`summed_loss` in the script",
        "`--data`; `kit/text/documents.py` decides what a record means",
    ),
    "finetune": (
        "`--model`; `shard` in the script decides how it is split",
        "`summed_loss` in the script",
        "`--data`, and `--preview 3` to see it as it will be trained",
    ),
}


def readme_of(name: str, kit_paths: Iterable[str]) -> str:
    used = {str(PurePosixPath(path).parent) for path in kit_paths}
    model, loss, data = WHERE_TO_CHANGE[name]
    lines = [
        f"# {name}",
        "",
        f"This code is yours. `python {name}.py --out run` trains on every GPU,",
        "or on CPU ranks, and the same command resumes. `--help` lists the flags, and",
        "the script's first lines list its packages.",
        "",
        "| Path | Holds |",
        "|---|---|",
        f"| `{name}.py` | the sharding, the training step and the loop |",
        *(
            f"| `{folder}/` | {job} |"
            for folder, job in FOLDERS.items()
            if folder in used
        ),
        "| `node.sh`, `train.sbatch` | multi-node launch, by torchrun or Slurm |",
        "",
        f"- To change the model: {model}.",
        f"- To change the loss: {loss}.",
        f"- To change the data: {data}.",
    ]
    return "\n".join([*lines, ""])


def companion_files(name: str, kit_paths: Iterable[str]) -> dict[str, str]:
    files = {"README.md": readme_of(name, kit_paths)}
    for script in ("node.sh", "train.sbatch"):
        text = (SCRIPTS / script).read_text("utf-8")
        files[script] = text.replace("finetune.py --data /shared/data", f"{name}.py")
    return files
