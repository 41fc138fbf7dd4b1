"""Parses the command line. A command's module is imported only when it runs."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from zipfile import BadZipFile


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jbatch", description="Fixed-shape batches for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)

    summary = "train a small graph network on the standard library's functions"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--epochs", type=int, default=2, help="default: %(default)s")
    demo.add_argument("--batch-size", type=int, default=64, help="default: %(default)s")
    demo.add_argument("--seed", type=int, default=0, help="default: %(default)s")

    summary = "show how well a budget fits a dataset"
    report = commands.add_parser("report", help=summary, description=summary)
    report.add_argument(
        "data",
        nargs="*",
        help="saved stores or directories of them, .npz files, Parquet files or directories, or "
        "with --cutoff files of atomic structures (default: built-in data)",
    )
    report.add_argument("--cutoff", type=float, help="connect atoms closer than this distance")
    budget_group = report.add_mutually_exclusive_group()
    budget_group.add_argument(
        "--batch-size", type=int, default=32, help="fit a budget (default: 32)"
    )
    budget_group.add_argument(
        "--budget", help="or specify one, such as n_node=1024,n_edge=2048,n_graph=64"
    )
    report.add_argument("--packing", choices=["tight", "in_order"], default="tight")
    report.add_argument("--oversize", choices=["error", "skip", "separate"], default="error")
    report.add_argument("--plot", metavar="FILE", help="also save plots, as .png, .svg or .pdf")

    summary = "check saved stores against their checksums"
    verify = commands.add_parser("verify", help=summary, description=summary)
    verify.add_argument("stores", nargs="+", help="paths or URLs of stores or directories of them")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command in `arguments`. Invalid input prints one line and exits with status 1."""
    options = vars(_build_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Note: {message}", file=sys.stderr)
            import_module(f"jbatch.cli.{command}").run_command(**options)
    except (ValueError, TypeError, OSError, ImportError, EOFError, BadZipFile) as error:
        sys.exit(f"jbatch {command}: {error}".replace("oversize=", "--oversize "))
    except KeyboardInterrupt:
        sys.exit(130)
