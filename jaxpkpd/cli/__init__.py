"""The command line. JAX is imported only once there is work to do."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from . import dose_response
from .examples import copy_example, list_examples
from .options import add_common_options

NOTHING_COMPUTED, BAD_INPUT, INTERRUPTED = 1, 2, 130
_RANKS = "NUM_PROCESSES", "PROCESS_ID"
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
        add_common_options(command, f"CONFIG-{name}")
    dose_response.add_command(commands)
    example = commands.add_parser("example", help="list the examples, or copy one here")
    example.add_argument("name", nargs="?")
    return parser


def _tune_process() -> None:
    """Settings that only a process of our own may change."""
    gc.set_threshold(100_000)  # importing and tracing make many objects, and nearly all stay in use
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's time limit then acts as Ctrl-C does
    # Without unrolling, XLA compiles a third sooner and vectorises more.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling")


def _join_hosts() -> None:
    """JAX finds the others by itself under Slurm or Open MPI. Elsewhere three variables say where they are."""
    import jax

    try:
        count, rank = (int(it) if (it := os.environ.get(f"JAX_{name}")) else None for name in _RANKS)
        detection = None if count is None else "deactivate"
        jax.distributed.initialize(num_processes=count, process_id=rank, cluster_detection_method=detection)
    except ValueError as error:
        raise InputError(
            "--hosts needs a launch by srun or mpirun, or else JAX_COORDINATOR_ADDRESS, JAX_NUM_PROCESSES and "
            f"JAX_PROCESS_ID: {error}"
        ) from None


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
        if arguments.hosts:
            _join_hosts()
        if arguments.command == "dose-response":
            return 0 if dose_response.run(arguments) else NOTHING_COMPUTED
        from .commands import run

        return 0 if run(arguments) else NOTHING_COMPUTED
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except OSError as error:
        print(f"error: {error.filename or 'the results could not be written'}: {error.strerror}", file=sys.stderr)
        return NOTHING_COMPUTED
    except MemoryError:
        print("error: there is not enough memory for this job", file=sys.stderr)
        return NOTHING_COMPUTED
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
