"""The ``fsdp2-cookbook`` command."""

import argparse
import sys
from pathlib import Path

from .kit.errors import UserError
from .kit.flags import SettingsParser, whole_number
from .plan.settings import add_plan_flags
from .runner.commands import copy, list_recipes
from .runner.recipes import find_recipe, run_recipe


def build_parser() -> argparse.ArgumentParser:
    parser = SettingsParser(
        prog="fsdp2-cookbook", description="Run and copy recipes for PyTorch FSDP2."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("list", help="each recipe's name and purpose")

    run = commands.add_parser(
        "run",
        help="run a recipe on this machine",
        usage="%(prog)s NAME [--ranks N] [-- ARGS]",
        description="Run a recipe. What follows -- goes to the recipe.",
    )
    run.add_argument("name", metavar="NAME", help="a name from `fsdp2-cookbook list`")
    run.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes to start (default: the recipe's; for a pipeline, one a GPU)",
    )

    copier = commands.add_parser(
        "copy",
        help="write a recipe that needs nothing from this package",
        description="Write DIR/NAME.py, and for a pipeline the files that it uses.",
    )
    copier.add_argument(
        "name", metavar="NAME", help="a name from `fsdp2-cookbook list`"
    )
    copier.add_argument(
        "folder", nargs="?", type=Path, default=".", metavar="DIR", help="default: here"
    )
    copier.add_argument("--force", action="store_true", help="overwrite existing files")

    migrate = commands.add_parser(
        "migrate",
        help="move FSDP1 code or an Accelerate config to FSDP2",
        description="Print the diff that moves PATH to FSDP2. None of its code is run.",
        epilog="Status: 0 fully migrated, 1 something needs a person, 2 unreadable.",
    )
    migrate.add_argument(
        "path", type=Path, metavar="PATH", help="a Python or YAML file, or a folder"
    )
    migrate.add_argument("--write", action="store_true", help="apply the diff")

    check = commands.add_parser(
        "check",
        help="watch a training script for FSDP2 mistakes",
        usage="%(prog)s SCRIPT [--ranks N] [--steps K] [--json] [-- ARGS]",
        description="Run SCRIPT on real ranks, watch its first steps, and stop it. "
        "What follows -- goes to the script.",
        epilog="Status: 0 nothing found, 1 findings, 2 could not be checked.",
    )
    check.add_argument("script", type=Path, metavar="SCRIPT", help="as for torchrun")
    check.add_argument(
        "--ranks",
        type=whole_number(1),
        metavar="N",
        help="processes to start (default: one a GPU, and at least 2)",
    )
    check.add_argument(
        "--steps",
        type=whole_number(0),
        default=5,
        metavar="K",
        help="optimizer steps to watch; 0 watches to the end (default: %(default)s)",
    )
    check.add_argument("--json", action="store_true", help="print the report as JSON")

    plan = commands.add_parser(
        "plan",
        help="say what a finetune run will need, and whether it fits",
        description="Trace a step of finetune, with no GPU and no weights.",
    )
    add_plan_flags(plan)
    return parser


def dispatch(args: argparse.Namespace, passed_on: list[str]) -> int:
    """Each tool is imported when it is called, so that the others answer at once."""
    match args.command:
        case "list":
            list_recipes()
        case "run":
            run_recipe(find_recipe(args.name), args.ranks, passed_on)
        case "copy":
            copy(args.name, args.folder, args.force)
        case "migrate":
            from .migrate.command import migrate

            return migrate(args.path.expanduser(), args.write)
        case "check":
            from .check.command import check

            script = args.script.expanduser()
            return check(script, args.ranks, args.steps, passed_on, args.json)
        case "plan":
            from .plan.command import plan

            print(plan(args))
    return 0


def main() -> None:
    ours, theirs = sys.argv[1:], []
    passes_flags_on = ours[:1] in (["run"], ["check"])
    if passes_flags_on and "--" in ours:
        ours, theirs = ours[: ours.index("--")], ours[ours.index("--") + 1 :]
    parser = build_parser()
    args, unknown = parser.parse_known_args(ours)
    if unknown:
        hint = "; the script's own flags go after --" if passes_flags_on else ""
        parser.error(f"unknown argument {unknown[0]}{hint}")
    try:
        sys.exit(dispatch(args, theirs))
    except BrokenPipeError:  # as after `| head`
        sys.stderr.close()
    except (UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
