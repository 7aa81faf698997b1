"""Argument parsing and exit statuses. JAX loads only once a command runs."""

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version

import dropreg


def _verify(options: argparse.Namespace) -> int:
    report = dropreg.verify(
        options.claims, seed=options.seed, num_samples=options.samples, progress=True
    )
    print(json.dumps(report.to_dict(), indent=2) if options.json else report)
    return 1 if report.surprises else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dropreg", description=dropreg.__doc__)
    parser.add_argument("--version", action="version", version=version("dropreg"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    shared.add_argument("--json", action="store_true", help="print the results as JSON")

    verify = commands.add_parser(
        "verify",
        parents=[shared],
        help="check theorems about dropout numerically",
        description="Check theorems about dropout on random heads and on heads fitted to real "
        "data. The exit status is 1 only if a verdict contradicts the claim's proof.",
    )
    verify.add_argument(
        "claims", nargs="*", metavar="CLAIM", help="such as linear-closed-form (default: all)"
    )
    verify.add_argument(
        "--samples",
        type=int,
        default=256,
        help="masks per example where a head is too wide to enumerate (default: 256)",
    )
    verify.set_defaults(run=_verify)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except ValueError as error:
        print(f"dropreg: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
