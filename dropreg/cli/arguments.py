"""The commands' arguments and help. Options left at None take the Python function's default."""

from argparse import ArgumentParser, BooleanOptionalAction, _SubParsersAction
from collections.abc import Callable
from importlib.metadata import version

import dropreg

READING = (
    *("labels", "id_column", "groups", "drop", "use", "categorical"),
    *("sheet", "decimal", "features_in_rows", "drop_unmatched"),
    *("task", "missing", "not_missing"),
)
TRAINING = "model", "folds", "epochs", "learning_rate", "batch_size", "penalties", "positive"
REGULARIZERS = "keep", "l1", "l2", "weight_decay", "max_norm", "unit_norm", "penalty"
APPLYING = (
    *("keep", "labels", "id_column", "seed", "sheet", "decimal", "num_samples"),
    *("allow_missing", "same_strand", "any_scale"),
)
VERIFYING = "seed", "num_samples", "false_alarm", "replay"

_PENALTIES = (
    *("exact", "gaussian", "taylor"),
    *("explicit", "explicit+implicit", "matched_l2", "weighted_l2"),
)
_SAMPLES = "masks per example where no exact value exists (default: 256)"
_FILE = (
    "CSV, TSV or GEO series matrix (also .gz), xlsx, Parquet, ARFF, npz, PLINK .bed or .raw, "
    "openml:NAME_OR_ID, or one of breast_cancer, digits, iris, wine"
)


def _command(
    commands: "_SubParsersAction[ArgumentParser]", name: str, summary: str, details: str = ""
) -> ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}. {details}"
    command = commands.add_parser(name, help=summary, description=description)
    command.add_argument("--seed", type=int, default=0, help="random seed (default: 0)")
    command.add_argument("--json", action="store_true", help="print the results as JSON")
    return command


def _add_format(add: Callable[..., object]) -> None:
    add("--labels", metavar="FILE", help="a file that holds the target, joined on sample ids")
    add("--id", dest="id_column", metavar="COL", help="the column of sample ids")
    add("--sheet", metavar="NAME", help="the workbook's sheet (default: the one that fits)")
    add(
        "--decimal", choices=(".", ","), metavar="MARK", help=". or , (default: told from the file)"
    )


def _add_reading(command: ArgumentParser) -> None:
    reading = command.add_argument_group("reading")
    add = reading.add_argument
    add("--target", metavar="COL", help="the column of classes or numbers to predict")
    tasks = "classification", "regression"
    add("--task", choices=tasks, help="(default: told from the target's values)")
    add("--drop-unmatched", action="store_true", help="leave out samples that --labels lacks")
    either = reading.add_mutually_exclusive_group().add_argument
    shared = "rows that share its value stay in the same fold (repeat for an id of several columns)"
    either("--groups", action="append", metavar="COL", help=shared)
    either("--no-groups", dest="groups", action="store_const", const=(), help="rows are unrelated")
    add("--drop", action="append", metavar="COL", help="leave out a column (repeatable)")
    add("--use", action="append", metavar="COL", help="a column that looks like an id is not one")
    add("--categorical", action="append", metavar="COL", help="encode a column as categories")
    add("--missing", action="append", metavar="TEXT", help="this marks a missing value too")
    add(
        "--not-missing", action="append", metavar="TEXT", help="this, such as NA or 999, is a value"
    )
    add("--features-in-rows", action=BooleanOptionalAction, help="(default: told from the file)")
    _add_format(add)


def _add_study(command: ArgumentParser) -> None:
    command.add_argument("file", metavar="FILE", help=_FILE)
    command.add_argument("--out", metavar="DIR", help="for results (default: a new folder here)")
    command.add_argument("--overwrite", action="store_true", help="replace results in --out")
    _add_reading(command)

    add = command.add_argument_group("training").add_argument
    add(
        "--model",
        help="linear or logistic (the default), mlp, basic, l1, l2, concat or residual-concat",
    )
    weights = "balanced, or CLASS=WEIGHT (repeatable)"
    add("--class-weight", action="append", metavar="WEIGHT", help=weights)
    add("--positive", metavar="CLASS", help="of two classes, the one that sensitivity is about")
    add("--folds", type=int, metavar="N", help="(default: 5)")
    for name, kind in (("epochs", int), ("learning-rate", float), ("batch-size", int)):
        add(f"--{name}", type=kind, metavar="N", help="(default: from the data's shape)")


def _add_regularizers(command: ArgumentParser) -> None:
    defaults = "Without any, linear has --l2 0.01, mlp has --keep 0.8, and the others their own."
    add = command.add_argument_group("regularisers", defaults).add_argument
    add("--keep", type=float, metavar="P", help="dropout: the probability that a unit stays")
    add("--l1", type=float, metavar="X", help="add X times the sum of absolute weights")
    add("--l2", type=float, metavar="X", help="add X times the sum of squared weights")
    add("--weight-decay", type=float, metavar="X", help="decoupled weight decay")
    add("--max-norm", type=float, metavar="X", help="cap each unit's weight norm")
    add("--unit-norm", action="store_true", default=None, help="hold each unit's norm at 1")
    add(
        "--penalty",
        choices=_PENALTIES,
        help="add this penalty in place of sampling masks",
    )


def _add_applying(command: ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="DIR", help="a folder written by train or compare")
    add("file", metavar="FILE", help=_FILE)
    add("--keep", type=float, metavar="P", help="the dropout to measure (default: the model's own)")
    add("--allow-missing", action="store_true", help="impute columns that cannot be matched")
    add("--same-strand", action="store_true", help="recode A/T and C/G SNPs by their letters")
    add("--any-scale", action="store_true", help="take columns on another scale than in training")
    _add_format(add)


def _add_verify(command: ArgumentParser) -> None:
    add = command.add_argument
    claims = "a name such as linear-closed-form, or a .py file of conjectures (default: all names)"
    add("claims", nargs="*", metavar="CLAIM", help=claims)
    add("--report", metavar="FILE.html", help="also write the results as one self-contained page")
    add("--samples", dest="num_samples", type=int, metavar="N", help=_SAMPLES)
    rate = "the chance that sampling refutes a true claim (default: 1e-6)"
    add("--false-alarm", type=float, metavar="P", help=rate)
    folder = "for unexpected counterexamples (default: %(default)s)"
    add("--out", default="dropreg-counterexamples", metavar="DIR", help=folder)
    add("--replay", metavar="FILE.npz", help="check a saved counterexample again")
    add("--data", metavar="FILE", help=f"run the claims that apply on this data: {_FILE}")
    _add_reading(command)


def parser() -> ArgumentParser:
    top = ArgumentParser(prog="dropreg", description=dropreg.__doc__)
    top.add_argument("--version", action="version", version=version("dropreg"))
    commands = top.add_subparsers(required=True, dest="command", metavar="COMMAND")

    _add_verify(
        _command(
            commands,
            "verify",
            "check theorems about dropout, or your own conjectures, numerically",
            "The exit status is 1 only if a claim raises or gets a verdict that was not expected.",
        )
    )
    train = _command(commands, "train", "cross-validate one model, then fit and save it")
    _add_study(train)
    _add_regularizers(train)
    compare = _command(
        commands,
        "compare",
        "rank regularisers, pick one, and save it",
        "The headline score is nested: the choice never sees the rows that it is scored on.",
    )
    _add_study(compare)
    compare.add_argument(
        "--penalty",
        dest="penalties",
        action="append",
        choices=_PENALTIES,
        help="try this in place of sampled masks (repeatable; default: those that are quick)",
    )
    _add_applying(
        _command(
            commands,
            "predict",
            "print predictions and their dropout uncertainty as CSV",
            "Columns are matched by name, and SNPs by id and allele. A file with labels is scored.",
        )
    )
    gap = _command(commands, "gap", "measure a saved model's penalty, L2 gap and inference gap")
    _add_applying(gap)
    gap.add_argument("--samples", dest="num_samples", type=int, metavar="N", help=_SAMPLES)
    return top
