"""The ``fsdp2-cookbook`` command."""

import argparse
import sys
from pathlib import Path

from .kit.errors import UserError
from .kit.flags import SettingsParser, whole_number
from .plan.settings import add_plan_flags
from .runner.recipes import all_recipes, find_recipe, run_recipe
from .runner.standalone import copy_recipe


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

    copy = commands.add_parser(
        "copy",
        help="write a recipe that needs nothing from this package",
        description="Write DIR/NAME.py, and DIR/kit/ for pretrain and finetune.",
    )
    copy.add_argument("name", metavar="NAME", help="a name from `fsdp2-cookbook list`")
    copy.add_argument(
        "folder", nargs="?", type=Path, default=".", metavar="DIR", help="default: here"
    )
    copy.add_argument("--force", action="store_true", help="overwrite existing files")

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
        if args.command == "list":
            width = max(len(recipe.name) for recipe in all_recipes())
            for recipe in all_recipes():
                print(f"{recipe.name:{width}}  {recipe.purpose}")
        elif args.command == "run":
            run_recipe(find_recipe(args.name), args.ranks, theirs)
        elif args.command == "migrate":
            from .migrate.command import migrate  # libcst is slow to import

            sys.exit(migrate(args.path, args.write))
        elif args.command == "check":
            from .check.command import check

            sys.exit(check(args.script, args.ranks, args.steps, theirs, args.json))
        elif args.command == "plan":
            from .plan.command import plan

            print(plan(args))
        else:
            recipe = find_recipe(args.name)
            script = copy_recipe(recipe, args.folder, args.force)
            print(f"Wrote {script}" + (" and kit/ beside it" * recipe.has_kit_folder))
    except BrokenPipeError:  # as after `| head`
        sys.stderr.close()
    except (UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
