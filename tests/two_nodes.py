"""Two torchrun agents in network namespaces. One node is killed and comes back.

test_clusters.py runs this inside a private network, in a folder that holds the job.
"""

import os
import subprocess
from pathlib import Path

import psutil
from clusters import JOB, use_hosts, wait_for_step, wait_until
from support import assert_same_run

from fsdp2_cookbook.processes.ranks import kill_tree

here = Path.cwd()


def make_node(name):
    """The command that enters a new machine of that name."""
    holder = subprocess.Popen(["unshare", "-nu", "sleep", "infinity"])
    wait_until(lambda: psutil.Process(holder.pid).name() == "sleep", name)
    return ["nsenter", "-t", str(holder.pid), "-n", "-u"]


def start(node, out):
    settings = {"HEAD": "node0", "NODES": "2", "RANKS_PER_NODE": "1", "RESTARTS": "3"}
    command = [*node, "bash", "node.sh", *JOB, f"--out={out}"]
    return subprocess.Popen(command, env=os.environ | settings)


try:
    use_hosts(here, {"node0": "10.0.0.1", "node1": "10.0.0.2"})
    nodes = [make_node("node0"), make_node("node1")]
    cable = (
        f"ip link add eth0 netns {nodes[0][2]} type veth peer eth0 netns {nodes[1][2]}"
    )
    subprocess.run(cable.split(), check=True)
    for number, node in enumerate(nodes):
        address = f"ip address add 10.0.0.{number + 1}/24 dev eth0"
        links = "ip link set lo up; ip link set eth0 up"
        setup = f"hostname node{number}; {address}; {links}"
        subprocess.run([*node, "sh", "-ec", setup], check=True)

    agents = [start(node, "unbroken") for node in nodes]
    assert [agent.wait(240) for agent in agents] == [0, 0]

    (here / "pause-5").touch()
    head, other = (start(node, "out") for node in nodes)
    wait_for_step(here / "out", 5)
    wait_until((here / "out/checkpoints/step-00000004").exists, "a checkpoint")
    ranks = psutil.Process(head.pid).children()
    kill_tree(other.pid)
    (here / "pause-5").unlink()
    wait_until(lambda: not any(rank.is_running() for rank in ranks), "the failure")
    assert [start(nodes[1], "out").wait(240), head.wait(240)] == [0, 0]
    assert_same_run(here / "out", here / "unbroken")
finally:
    for child in psutil.Process().children():
        kill_tree(child.pid)
