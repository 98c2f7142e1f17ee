"""What the tests of the launch scripts share: a job to run, and a private network."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support import ROOT, metrics_of

from fsdp2_cookbook.kit.text.embedded import embedded_text
from fsdp2_cookbook.processes.ranks import kill_tree
from fsdp2_cookbook.runner.recipes import find_recipe
from fsdp2_cookbook.runner.standalone import copy_recipe

JOB = [
    "pretrain.py",
    *["--size=100k", "--seq-len=32", "--global-batch=4", "--steps=12"],
]
JOB += ["--save-every=2", "--data=text", "--cpu"]
ENVIRONMENT = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
    "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}",
    "OMP_NUM_THREADS": "1",
}
# So that a test, and not the machine's speed, decides at which step things happen.
PAUSE = """        while Path(f"pause-{step}").exists() and not checkpoints.signals:
            time.sleep(0.05)
"""


def prepare_job(folder):
    script = copy_recipe(find_recipe("pretrain"), folder)
    line = "        checkpoints.after_step"
    text = script.read_text().replace(line, PAUSE + line)
    script.write_text(
        text.replace("import time", "import time\nfrom pathlib import Path")
    )
    (folder / "text").write_text(embedded_text()[:5000], encoding="utf-8")
    shutil.copytree(ROOT / "source/scripts", folder, dirs_exist_ok=True)


def wait_until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)


def wait_for_step(out, step):
    def reached():
        try:
            return metrics_of(out)[-1]["step"] >= step
        except (OSError, ValueError, IndexError):
            return False

    wait_until(reached, f"step {step}")


def why_no_namespaces():
    command = ["unshare", "-rnmu", "ip", "link", "add", "type", "veth"]
    try:
        subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "it needs iproute2 and network namespaces"
    return None


def use_hosts(folder, addresses):
    """In a private mount namespace, give names to addresses, and ask no name server."""
    lines = [f"{address} {name}\n" for name, address in addresses.items()]
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def run_isolated(script, folder, options="-rnmu"):
    """Run a script with a network, host name and mounts of its own."""
    command = ["unshare", options, sys.executable, script, "inside"]
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT) as process:
        try:
            return process.wait(timeout=900)
        except BaseException:
            kill_tree(process.pid)
            raise
