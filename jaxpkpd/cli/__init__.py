"""The command line. JAX is imported only once there is work to do."""

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from . import dose_response
from .examples import copy_example, list_examples

NOTHING_COMPUTED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_WITH_A_CONFIG = {
    "simulate": "solve a model for every subject",
    "fit": "estimate a model's parameters",
    "sample": "draw from the posterior of a model's parameters",
    "deconvolve": "estimate the unknown input that drove a model",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxpkpd", description="Simulate and fit PK/PD models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in _WITH_A_CONFIG.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("config", type=Path, help="a TOML file")
        command.add_argument("--data", type=Path, metavar="FILE", help="use this table instead of the config's")
        command.add_argument("--out", type=Path, metavar="DIR", help=f"default: results/CONFIG-{name}")
        command.add_argument("--cores", type=int, metavar="N", help="default: all")
    dose_response.add_command(commands)
    example = commands.add_parser("example", help="list the examples, or copy one here")
    example.add_argument("name", nargs="?")
    return parser


def _tune_process() -> None:
    """Settings that only a process of our own may change."""
    gc.set_threshold(100_000)  # importing and tracing make many objects, and nearly all stay in use
    atexit.register(gc.freeze)
    # Without unrolling, XLA compiles a third sooner and vectorises more.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an ID need not be printable in the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments.command == "example":
            print(copy_example(arguments.name) if arguments.name else list_examples())
            return 0
        if "jax" not in sys.modules:
            _tune_process()
        if arguments.command == "dose-response":
            return 0 if dose_response.run(arguments) else NOTHING_COMPUTED
        from .commands import run

        out = arguments.out or Path("results") / f"{arguments.config.stem}-{arguments.command}"
        return 0 if run(arguments.command, arguments.config, arguments.data, out, arguments.cores) else NOTHING_COMPUTED
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except OSError as error:
        print(f"error: {error.filename or 'the results could not be written'}: {error.strerror}", file=sys.stderr)
        return NOTHING_COMPUTED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
