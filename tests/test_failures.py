"""A run that goes wrong ends soon, says why, and leaves no process behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import sweep

from fsdp2_cookbook.processes.forked import run_forked
from fsdp2_cookbook.processes.torchrun import torchrun
from fsdp2_cookbook.runner.inline import inline_kit
from fsdp2_cookbook.runner.recipes import find_recipe

SCRIPT = """
import os, pathlib, time
from fsdp2_cookbook.kit.launch import launch
launch({needs})
from fsdp2_cookbook.kit.ranks import on_some_ranks, start_ranks, wait_for_ranks
start_ranks()
pathlib.Path(f"{{os.getpid()}}.pid").touch()
wait_for_ranks()
{line}
wait_for_ranks()  # waiting here
"""
ON_RANK_1 = "if os.environ['RANK'] == '1': "


@pytest.fixture
def start(tmp_path):
    started = []

    def run(line="", needs="", **env):
        script = tmp_path / f"job{len(started)}.py"
        script.write_text(inline_kit(SCRIPT.format(line=line, needs=needs)))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, script]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **pipes)
        )
        return started[-1]

    yield run
    for process in started:
        process.kill()
    deadline = time.monotonic() + 10
    while (left := running_ranks(tmp_path)) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left, "ranks were left behind"


def running_ranks(folder):
    pids = {int(path.stem) for path in folder.glob("*.pid")}
    found = psutil.process_iter(["status"])
    return [p for p in found if p.pid in pids and p.info["status"] != "zombie"]


def finish(process):
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


@pytest.mark.ranks
def test_the_first_real_error_is_the_one_shown(start):
    status, output = finish(start(ON_RANK_1 + "raise ValueError('the cause')"))
    assert status == 1 and output.count("Traceback") == 1
    assert "[rank 1]" in output and output.endswith("ValueError: the cause\n")


@pytest.mark.ranks
@pytest.mark.parametrize(
    "hang", [*sweep("time.sleep(999)"), "[0 for _ in iter(int, 1) if _]"]
)
def test_a_hang_shows_every_ranks_stack(hang, start):
    status, output = finish(start(ON_RANK_1 + hang, FSDP2_COOKBOOK_TIMEOUT="8"))
    assert status == 1 and "has not moved for 8 s" in output
    stacks = {part[0]: part for part in output.split("[rank ")[1:]}
    assert "waiting here" in stacks["0"] and hang in stacks["1"]


@pytest.mark.ranks
def test_a_download_may_outlast_the_timeout(tmp_path):
    line = "on_some_ranks(os.environ['RANK'] == '0', lambda: time.sleep(6))"
    (tmp_path / "job.py").write_text(inline_kit(SCRIPT.format(line=line, needs="")))
    outcome = run_forked(["job.py"], 2, tmp_path, {"FSDP2_COOKBOOK_TIMEOUT": "4"})
    assert (outcome.statuses, outcome.text) == ([0, 0], "")


@pytest.mark.ranks
def test_two_runs_at_once_each_pass_on_their_status(start):
    runs = [start("time.sleep(3)"), start(ON_RANK_1 + "time.sleep(3); os._exit(7)")]
    assert [finish(run)[0] for run in runs] == [0, 7]


@pytest.mark.ranks
def test_a_killed_rank_is_named(start):
    status, output = finish(start(ON_RANK_1 + "os.kill(os.getpid(), 9)"))
    assert status == 137 and "rank 1 was killed by SIGKILL" in output


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("number", "expected"),
    [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)],
)
def test_a_signal_to_the_launcher_ends_the_ranks(number, expected, start, tmp_path):
    process = start("time.sleep(999)")
    while len(running_ranks(tmp_path)) < 2 and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(number)
    status, output = finish(process)
    assert status == expected and "Traceback" not in output


@pytest.mark.parametrize(
    ("needs", "env", "message"),
    [
        ("packages=['absent-package']", {}, "pip install 'absent-package'"),
        ("lowest_torch='99'", {}, "needs torch>=99"),
        ("", {"SLURM_STEP_NUM_TASKS": "8"}, "each task would train alone"),
        ("", {"OMPI_COMM_WORLD_SIZE": "2"}, "each task would train alone"),
        ("", {"FSDP2_COOKBOOK_TIMEOUT": "soon"}, "whole seconds"),
    ],
)
def test_what_is_missing_is_said_in_one_line(needs, env, message, start):
    status, output = finish(start(needs=needs, **env))
    assert status == 2 and output.count("\n") == 1 and message in output


@pytest.mark.ranks
def test_minimal_training_refuses_several_tasks_too(tmp_path):
    command = [sys.executable, find_recipe("minimal_training").path]
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "8"}
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode and "Start one torchrun" in done.stderr


@pytest.mark.ranks
def test_the_runners_deadline_ends_a_script_without_guards(tmp_path):
    script = "import os, time; open(f'{os.getpid()}.pid', 'w'); time.sleep(999)"
    (tmp_path / "job.py").write_text(script)
    status, output = torchrun(2, ["job.py"], tmp_path, deadline=8)
    assert status and "ended after 8 s" in output and not running_ranks(tmp_path)


OUTLIVES_RANK_0 = """
import time
import torch.distributed as dist

store, rank, _ = next(dist.rendezvous("env://"))
if rank == 0:
    store.set("last words", "goodbye")
else:
    time.sleep(2)
    print(store.get("last words"))
"""


@pytest.mark.ranks
def test_the_store_of_forked_ranks_outlives_rank_0(tmp_path):
    (tmp_path / "job.py").write_text(OUTLIVES_RANK_0)
    outcome = run_forked([tmp_path / "job.py"], 2, tmp_path)
    assert outcome.ok and "goodbye" in outcome.outputs[1], outcome.text
