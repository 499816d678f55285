"""The options of every command that computes something."""

import argparse
from pathlib import Path


def add_common_options(command: argparse.ArgumentParser, folder: str) -> None:
    add = command.add_argument_group("where to run and to write").add_argument
    add("--out", type=Path, metavar="DIR", default=None, help=f"default: results/{folder}")
    add("--cores", type=int, metavar="N", default=None, help="default: all")
    add("--kernel", action="store_true", default=False, help="on a GPU, compile a large job as one kernel")
    add("--hosts", action="store_true", default=False, help="share the work among the tasks of a cluster job")
