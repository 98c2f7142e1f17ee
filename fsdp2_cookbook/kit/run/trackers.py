"""TensorBoard, Weights & Biases and MLflow. A resume carries on in the same run."""

from collections.abc import Callable
from typing import Any

from ..errors import UserError, in_brief
from .folder import Run

Tracker = tuple[Callable[[dict[str, Any]], object], Callable[[], object]]  # log, close


def tensorboard_tracker(run: Run, first_step: int) -> Tracker:
    from torch.utils.tensorboard import SummaryWriter

    board = SummaryWriter(str(run.out / "tensorboard"), purge_step=first_step)

    def log(line: dict[str, Any]) -> None:
        for name in line.keys() - {"step"}:
            board.add_scalar(name, line[name], line["step"])
        board.flush()

    return log, board.close


def wandb_tracker(run: Run, first_step: int) -> Tracker:
    import wandb

    names: Any = {"id": run.id, "name": run.out.name, "dir": run.out}
    session = wandb.init(**names, config=run.settings, resume="allow")
    session.define_metric("*", step_metric="step")  # its own counter cannot go back
    return session.log, session.finish


def mlflow_tracker(run: Run, first_step: int) -> Tracker:
    import mlflow

    found = mlflow.search_runs(None, f"tags.run = '{run.id}'", output_format="list")
    earlier = found[0].info.run_id if found else None
    mlflow.start_run(earlier, run_name=run.out.name, tags={"run": run.id})
    mlflow.log_params({} if earlier else run.settings)  # they cannot be changed later
    return lambda line: mlflow.log_metrics(line, line["step"], False), mlflow.end_run


def start_trackers(run: Run, first_step: int) -> list[Tracker]:
    """Those that the run's settings switch on."""
    trackers = []
    for start in (tensorboard_tracker, wandb_tracker, mlflow_tracker):
        if run.settings.get(name := start.__name__.removesuffix("_tracker")):
            try:
                trackers.append(start(run, first_step))
            except Exception as error:  # each library has its own kinds
                raise UserError(f"--{name} did not start: {in_brief(error)}") from error
    return trackers
