"""What `migrate` flags, what it keeps, and how it treats files."""

import re
import textwrap

import pytest
from support import FSDP1_SCRIPTS, ROOT

from fsdp2_cookbook.migrate import command
from fsdp2_cookbook.migrate.findings import entry_for, marks_in
from fsdp2_cookbook.migrate.python_code import migrate_python

HEAD = """\
import copy, torch
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, ShardingStrategy, StateDictType
from elsewhere import Net, settings, train

model = Net()
"""
WRAP = "model = FSDP(model)\n"
SUMMON = "with FSDP.summon_full_params(model):\n  for p in model.parameters():\n    "
PAGE = (ROOT / "source/fsdp1.md").read_text()
ENTRIES = {entry_for(name) for name in re.findall(r"(?m)^### `(\w+)`", PAGE)}
SCRIPT = (FSDP1_SCRIPTS / "transformer_policy.py").read_text()


def flagged(text, entry):
    result = migrate_python(text)
    assert entry_for(entry) in {finding.entry for finding in result.findings} <= ENTRIES
    assert len(marks_in(result.text)) == len(result.findings)
    again = migrate_python(result.text)
    assert again.text == result.text and len(again.findings) == len(result.findings)
    compile(result.text, "migrated", "exec")
    return result


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        ("FSDP(model, param_init_fn=train)", "param_init_fn"),
        ("FSDP(Net(device='meta'))", "param_init_fn"),
        ("FSDP(model, ignored_modules=[model.head])", "ignored_modules"),
        ("FSDP(model, auto_wrap_policy=lambda m, recurse, n: n)", "auto_wrap_policy"),
        ("FSDP(model, sharding_strategy=settings.strategy)", "sharding_strategy"),
        ("FSDP(model, mixed_precision=settings.precision)", "mixed_precision"),
        ("FSDP(model, device_mesh=settings.mesh)", "device_mesh"),
        ("FSDP(model, (1, 2), ShardingStrategy.HYBRID_SHARD)", "process_group"),
        (
            "low = MixedPrecision(keep_low_precision_grads=True)\n"
            "FSDP(model, mixed_precision=low)",
            "keep_low_precision_grads",
        ),
        ("FSDP(model, **settings)", "module"),
        ("kw = {}\nif settings: kw['device_id'] = 0\nFSDP(model, **kw)", "module"),
        ("n = 0\nkw = dict(device_id=n)\nn = 1\nFSDP(model, **kw)", "module"),
        ("model = FSDP(model, device_id=0) if settings else model", "module"),
        ("class Mine(FSDP): ...", "module"),
        ("from torch.distributed.fsdp import *", "module"),
    ],
)
def test_a_wrapper_in_doubt_keeps_the_whole_file_on_fsdp1(code, entry):
    text = f"{HEAD}{code}\n{WRAP}model.clip_grad_norm_(1.0)\n"
    assert re.sub(r"(?m)^# .*\n", "", flagged(text, entry).text) == text


@pytest.mark.parametrize(
    ("code", "entry"),
    [
        (SUMMON + "p.data.mul_(2)", "summon_full_params"),
        (SUMMON + "p.data = p * 2", "summon_full_params"),
        (SUMMON + "p -= 1", "summon_full_params"),
        (SUMMON + "train(p)", "summon_full_params"),
        (SUMMON + "torch.nn.init.zeros_(p)", "summon_full_params"),
        (SUMMON + "model.head.weight[0] = 1", "summon_full_params"),
        (SUMMON + "model(p)", "summon_full_params"),
        ("model.register_comm_hook(None, train)", "register_comm_hook"),
        ("model.apply(train)", "apply"),
        ("model.save_pretrained('out')", "state_dict"),
        ("model.encoder.state_dict()", "state_dict"),
        ("if settings.rank == 0:\n  torch.save(model.state_dict(), 'a')", "state_dict"),
        ("def save(model):\n  return model.state_dict()", "state_dict"),
        ("ema = copy.deepcopy(model)", "state_dict"),
        ("train(model)", "module"),
        ("hasattr(model, 'no_sync')", "no_sync"),
        ("def step(model):\n  with model.no_sync(): ...", "no_sync"),
        ("torch.nn.utils.clip_grad_norm_(model.parameters(), 1)", "clip_grad_norm_"),
        ("[p for p in model.parameters() if p.dim() > 1]", "use_orig_params"),
        ("dict(model.named_parameters())", "named_parameters"),
        ("torch.optim.Adam(model.parameters()).state_dict()", "optim_state_dict"),
        ("FSDP.rekey_optim_state_dict(1, 2, model)", "rekey_optim_state_dict"),
        (
            "with FSDP.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):\n"
            "  model.state_dict()",
            "state_dict_type",
        ),
    ],
)
def test_a_use_in_doubt_is_left_and_marked(code, entry):
    result = flagged(f"{HEAD}{WRAP}{code}\n", entry)
    assert code in re.sub(r"(?m)^ *# .*\n", "", result.text) and result.shards
    assert min(finding.line for finding in result.findings) > (HEAD + WRAP).count("\n")


def test_a_comment_that_leaves_its_argument_names_it():
    call = "FSDP(\n  model,\n  forward_prefetch=True,  # faster\n  # why\n)"
    text = migrate_python(f"{HEAD}model = {call}\n").text
    assert "\n# forward_prefetch: faster\n# why\n" in text


def test_what_else_changes_without_an_error():
    flagged(
        f"{HEAD}adam = torch.optim.Adam(model.parameters())\n{WRAP}", "use_orig_params"
    )
    flagged(f"{HEAD}outer = FSDP(model)\nmodel.state_dict()\n", "state_dict")
    half = "torch.nn.BatchNorm1d\nFSDP(model, mixed_precision=MixedPrecision(1))\n"
    flagged(HEAD + half, "_module_classes_to_ignore")
    either = """
        if settings:
            model = FSDP(model)
        else:
            model = torch.nn.parallel.DistributedDataParallel(model)
        with model.no_sync(): ...
    """
    flagged(HEAD + textwrap.dedent(either), "no_sync")


def test_every_entry_that_the_tool_names_exists():
    code = "".join(
        p.read_text() for p in (ROOT / "fsdp2_cookbook/migrate").glob("*.py")
    )
    named = re.findall(r'(?:reason|\."), "(\w+)"\)', code)
    assert len(named) > 30 and set(map(entry_for, named)) <= ENTRIES


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("FULL_SHARD", "fully_shard(module)"),
        ("SHARD_GRAD_OP", "fully_shard(module, reshard_after_forward=False)"),
        ("NO_SHARD", "(dist.get_world_size(), 1)"),
        ("HYBRID_SHARD", "(dist.get_world_size() // per_node, per_node)"),
    ],
)
def test_a_strategy_keeps_its_layout(strategy, expected):
    """Any layout gives the same losses, so the scripts cannot show this."""
    call = f"FSDP(model, None, ShardingStrategy.{strategy}, None, Policy([Net]))"
    more = "from torch.distributed.fsdp.wrap import ModuleWrapPolicy as Policy\n"
    result = migrate_python(f"{HEAD}{more}torch.cuda.set_device(0)\n{call}\n")
    assert expected in result.text and not result.findings


def test_new_names_hide_none_of_the_files_own():
    code = "mesh = module = dist = fully_shard = 1\nFSDP(model, device_id='cpu')\n"
    text = migrate_python(HEAD + code).text
    assert "fsdp_fully_shard(model, mesh=fsdp_mesh)" in text and "fsdp_dist.get" in text


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("latin-1"),
        lambda text: text.replace("    ", "\t").encode(),
        lambda text: text.rstrip().encode(),
    ],
    ids=["CRLF", "CR", "mark", "UTF-16", "Latin-1", "tabs", "no last line end"],
)
def test_a_file_stays_as_it_was_saved(save, tmp_path):
    coding = "latin-1" if save("é") == b"\xe9" else "utf-8"
    text = f"# coding: {coding}\n{SCRIPT}".replace("compute", "é").replace(
        "fit(model)", "if 'é':\n    fit(model)"
    )
    (tmp_path / "toy.py").touch()
    (path := tmp_path / "train.py").write_bytes(save(text))
    path.chmod(0o751)
    assert command.migrate(tmp_path, apply=True) == 0
    assert path.read_bytes() == save(migrate_python(text, {"toy"}).text) != save(text)
    assert path.stat().st_mode & 0o777 == 0o751


def test_the_command_prints_a_diff_and_runs_nothing(cookbook, tmp_path):
    text = f"open('ran', 'w')\n{HEAD}{WRAP}train(model)\n"
    (path := tmp_path / "job.py").write_text(text)
    done = cookbook("migrate", "job.py")
    assert done.returncode == 1 and path.read_text() == text
    assert (
        "-model = FSDP(model)\n" in done.stdout and "+fully_shard(model)" in done.stdout
    )
    assert "job.py:9: to do: train is in another file" in done.stderr
    written = cookbook("migrate", "job.py", "--write")
    line = int(re.search(r"job.py:(\d+): to do", written.stderr)[1])
    assert "TODO(fsdp2)" in path.read_text().splitlines()[line - 1]
    again = cookbook("migrate", "job.py", "--write")
    assert (again.returncode, again.stdout) == (1, "") and not (
        tmp_path / "ran"
    ).exists()
    assert cookbook("migrate", "absent.py").returncode == 2


def test_an_unreadable_file_is_named_and_the_rest_go_on(tmp_path, capfd):
    contents = {
        "a.py": b"x = 1\ndef (",
        "b.py": b"x = 1\ny = 2\n# \xff",
        "c.yaml": b"fsdp_config: [",
        "d.py": b"#" * 1_000_001,
        "e.py": (HEAD + WRAP).encode(),
        ".venv/f.py": (HEAD + WRAP).encode(),
    }
    (tmp_path / ".venv").mkdir()
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    assert command.migrate(tmp_path, apply=True) == 2
    said = capfd.readouterr().err
    assert all(
        x in said for x in ("a.py:2: ", "b.py:3: ", "c.yaml:1: ", "1,000,000 bytes")
    )
    assert [n for n, c in contents.items() if (tmp_path / n).read_bytes() != c] == [
        "e.py"
    ]


def test_a_folder_moves_together(tmp_path, capfd):
    saver = HEAD + "def save(model: FSDP):\n    return model.state_dict()\n"
    neighbour = "def step(model):\n    model.clip_grad_norm_(1.0)\n"
    for name, text in {"saver": saver, "step": neighbour, "main": HEAD + WRAP}.items():
        (tmp_path / f"{name}.py").write_text(text)
    assert command.migrate(tmp_path, apply=False) == 1
    diff, said = capfd.readouterr()
    assert "get_model_state_dict(" in diff and "step.py" not in diff
    assert "step.py:2: to do" in said

    (tmp_path / "main.py").write_text(HEAD + "FSDP(model, **settings)\n")
    assert command.migrate(tmp_path, apply=True) == 1
    assert "return model.state_dict()" in (tmp_path / "saver.py").read_text()
