"""The launcher and the launch scripts, with real torchrun agents."""

import signal
import socket
import subprocess
import sys
import time

import pytest
from clusters import (
    ENVIRONMENT,
    JOB,
    prepare_job,
    run_isolated,
    wait_for_step,
    why_no_namespaces,
)
from support import ROOT, sweep
from torch.distributed.run import get_args_parser

from fsdp2_cookbook.processes.ranks import kill_tree

pytestmark = pytest.mark.ranks


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.mark.parametrize("number", [signal.SIGTERM, *sweep(signal.SIGUSR1)])
def test_a_signal_to_the_launcher_leaves_45_seconds_to_save(number, tmp_path):
    prepare_job(tmp_path)
    (tmp_path / "pause-1").touch()
    writer = tmp_path / "kit/run/checkpoints.py"
    slow = "__import__('time').sleep(45); dcp.save("
    writer.write_text(writer.read_text().replace("dcp.save(", slow))
    launchers = {"ours": [sys.executable]}
    if "--shutdown-timeout" in get_args_parser().format_help():  # not in torch 2.11
        launchers["script"] = ["bash", "node.sh"]
    env = ENVIRONMENT | {"HEAD": "127.0.0.1", "NODES": "1", "RANKS_PER_NODE": "2"}
    env |= {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"FSDP2_COOKBOOK_TIMEOUT": "40"}
    jobs, sent = {}, {}
    try:
        for name, launcher in launchers.items():
            out = tmp_path / name
            command = [*launcher, *JOB, f"--out={out}"]
            port = {"PORT": free_port()}
            jobs[out] = subprocess.Popen(command, cwd=tmp_path, env=env | port)
        for out, job in jobs.items():
            wait_for_step(out, 1)
            job.send_signal(number)
            sent[out] = time.monotonic()
        for out, job in jobs.items():
            assert job.wait(240) == (128 + number if "ours" in out.name else 1)
            assert time.monotonic() - sent[out] > 45
            assert [p.name for p in out.glob("checkpoints/*")] == ["step-00000001"]
    finally:
        for job in jobs.values():
            if job.poll() is None:
                kill_tree(job.pid)


def test_two_nodes_of_which_one_is_killed_and_comes_back(tmp_path, unless, capfd):
    unless(why_no_namespaces())
    prepare_job(tmp_path)
    assert run_isolated(ROOT / "tests/two_nodes.py", tmp_path) == 0
    assert "resumed from out/checkpoints/step-00000004" in capfd.readouterr().out
