"""FSDP1 scripts in many styles train to the same losses before and after migration."""

import subprocess
import sys

import pytest
from support import FSDP1_SCRIPTS, migrated_scripts, reported_values

from fsdp2_cookbook.migrate.command import migrate
from fsdp2_cookbook.processes.forked import run_forked

NAMES = sorted({path.stem for path in FSDP1_SCRIPTS.glob("*.py")} - {"toy", "gpu_only"})


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    return migrated_scripts(tmp_path_factory.mktemp("scripts"))


def values_of(script, ranks, cwd):
    outcome = run_forked([script], ranks, cwd)
    assert outcome.ok, outcome.text
    return reported_values(outcome.text)


@pytest.mark.ranks
@pytest.mark.parametrize("name", NAMES)
def test_the_same_losses(name, migrated, tmp_path):
    ranks = 4 if name == "hybrid_mesh" else 2
    before = values_of(FSDP1_SCRIPTS / f"{name}.py", ranks, tmp_path)
    after = values_of(migrated / f"{name}.py", ranks, tmp_path)
    assert len(before) >= 8 and after == pytest.approx(before, rel=1e-5)


@pytest.mark.ranks
def test_ranks_with_other_seeds_get_rank_0s_weights(migrated, tmp_path):
    one_seed = values_of(FSDP1_SCRIPTS / "plain.py", 2, tmp_path)
    after = values_of(migrated / "gpu_only.py", 2, tmp_path)
    assert after[:4] + after[5:9] == pytest.approx(one_seed, rel=1e-5)


@pytest.mark.slow
def test_the_result_is_clean_plain_pytorch_and_final(migrated):
    texts = {path.name: path.read_text() for path in migrated.glob("*.py")}
    assert texts.pop("toy.py") == (FSDP1_SCRIPTS / "toy.py").read_text()
    for name, text in texts.items():
        assert "fully_shard(" in text and "fsdp2_cookbook" not in text
        assert "FullyShardedDataParallel" not in text
        lines = (FSDP1_SCRIPTS / name).read_text().splitlines()
        assert all(line.partition("# ")[2] in text for line in lines)
    lint = "ruff", "check", "--isolated", "--no-cache", "--select=F,W", migrated
    subprocess.run([sys.executable, "-m", *lint], check=True)
    assert migrate(migrated, apply=True) == 0
    assert texts == {name: (migrated / name).read_text() for name in texts}
