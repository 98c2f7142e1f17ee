import re
import shutil
import subprocess

import yaml
from support import ROOT

WORKFLOWS = sorted((ROOT / ".github/workflows").glob("*.yml"))


def test_workflows_pass_actionlint(unless):
    unless(not shutil.which("actionlint") and "actionlint is not on PATH")
    config = ["-config-file", ROOT / ".github/actionlint.yaml"]
    subprocess.run(["actionlint", *config, *WORKFLOWS], cwd=ROOT, check=True)


def test_no_pull_request_reaches_a_self_hosted_runner():
    workflows = [yaml.safe_load(path.read_text()) for path in WORKFLOWS]
    (own,) = [one for one in workflows if "self-hosted" in str(one["jobs"])]
    assert own[True].keys() == {"push", "workflow_dispatch"}  # YAML reads `on` as True


def test_documents_and_workflows_name_real_make_targets():
    targets = set(re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text()))
    files = [*WORKFLOWS, *ROOT.glob("*.md"), *ROOT.glob("source/*.md")]
    text = "\n".join(path.read_text() for path in files)
    named = set(re.findall(r"(?m)(?:^|`|run: )make ([a-z-]+)", text))
    assert "test-gpu" in named and named <= targets
