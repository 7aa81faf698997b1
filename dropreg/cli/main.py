"""Running a command: its output and its exit status. JAX loads only once one runs."""

import gc
import json
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import dropreg
from dropreg.cli import arguments

if TYPE_CHECKING:
    from dropreg.claims.report import Report


@contextmanager
def _stoppable() -> Iterator[None]:
    """For work that writes no file: Ctrl-C ends the process at once.

    As an exception it would wait for compilations and threads, and JAX can swallow it.
    """
    previous = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _given(options: Namespace, names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def _say(*lines: object) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def _show(options: Namespace, as_json: object, as_text: object) -> None:
    print(json.dumps(as_json, indent=2) if options.json else as_text)


def _read(options: Namespace, file: str) -> "dropreg.Dataset":
    data = dropreg.read(file, options.target, **_given(options, arguments.READING))
    _say(data)
    return data


@_stoppable()
def _check_claims(options: Namespace) -> "Report":
    if options.report:
        from dropreg.claims.page import check_path

        check_path(options.report)
    if not options.data and any(_given(options, ("target", *arguments.READING)).values()):
        raise ValueError("--target and the other reading options need --data FILE")
    data = _read(options, options.data) if options.data else None
    settings = _given(options, arguments.VERIFYING)
    # What a user's file prints must not end up inside the JSON.
    with redirect_stdout(sys.stderr):
        return dropreg.verify(options.claims, data=data, progress=True, **settings)


def _verify(options: Namespace) -> int:
    report = _check_claims(options)
    try:
        report = report if options.replay else report.save_counterexamples(options.out)
    finally:  # the numbers survive a failure to save
        _show(options, report.to_dict(), report)
    if options.report:
        _say("Drawing the report...")
        report.save_html(options.report)
        _say(f"Saved the report to {options.report}")
    return 1 if report.surprises else 0


def _class_weight(words: list[str]) -> str | dict[str, float]:
    if words == ["balanced"]:
        return "balanced"
    try:
        return {name: float(weight) for name, weight in (word.rsplit("=", 1) for word in words)}
    except ValueError:
        raise ValueError("--class-weight takes balanced, or CLASS=WEIGHT such as ill=5") from None


@_stoppable()
def _run_study(options: Namespace) -> "dropreg.Study":
    from dropreg.studies.study import check_folder

    if options.out:
        check_folder(options.out, options.overwrite)
    data = _read(options, options.file)
    settings = _given(options, arguments.TRAINING)
    if options.class_weight:
        settings["class_weight"] = _class_weight(options.class_weight)
    if strengths := _given(options, arguments.REGULARIZERS):
        settings["regularizer"] = dropreg.Regularizer(**strengths)
    return getattr(dropreg, options.command)(data, seed=options.seed, progress=True, **settings)


def _study(options: Namespace) -> int:
    study = _run_study(options)
    from dropreg.studies.study import new_folder

    _say(*study.notes)
    folder = options.out or new_folder(f"dropreg-{options.command}")
    # The numbers come first, so that they survive a failure to save.
    _show(options, study.to_dict() | {"out": str(folder)}, study)
    study.save(folder, overwrite=options.overwrite)
    _say(f"Saved the model, results and pictures to {folder}")
    return 0


@_stoppable()
def _predict(options: Namespace) -> int:
    from dropreg.studies.sheets import write_csv

    settings = _given(options, arguments.APPLYING)
    predictions = dropreg.predict(options.model, options.file, progress=True, **settings)
    _say(*predictions.notes)
    if options.json:
        _show(options, predictions.to_dict(), None)
        return 0
    write_csv(predictions.to_frame(), sys.stdout)
    if predictions.scores:
        _say(f"On the {predictions.scored} samples with a label:", predictions.scores)
    return 0


@_stoppable()
def _gap(options: Namespace) -> int:
    from dropreg.studies.applying import layer_table

    _say("Measuring...")
    found = dropreg.gap(options.model, options.file, **_given(options, arguments.APPLYING))
    _say(*found["notes"])

    def error(name: str) -> str:
        return f" ± {found[name]:.1g}" if found[name] else " (exact)"

    against = "their labels" if found["labels"] == "file" else "the model's own predictions"
    output = "the predicted class's probability" if found["classes"] else "the prediction"
    text = (
        f"Dropout in the whole model, on {found['samples']} samples and {against}\n"
        f"penalty          {found['penalty']:>11.5g}{error('stderr')}\n"
        f"  plain L2       {found['l2']:>11.5g} at λ = {found['strength']:.4g}\n"
        f"  anisotropy     {found['anisotropy']:>11.5g}\n"
        f"  nonlinearity   {found['nonlinearity']:>11.5g}\n"
        f"gap to L2        {found['l2_gap']:>11.5g}\n"
        f"inference gap    {found['inference_gap']:>11.5g}{error('inference_gap_stderr')}, "
        f"the mean change in {output}\n"
        f"  Taylor term    {found['inference_gap_taylor']:>11.5g}\n\n{layer_table(found)}"
    )
    _show(options, found, text)
    return 0


_COMMANDS = {
    "verify": _verify,
    "train": _study,
    "compare": _study,
    "predict": _predict,
    "gap": _gap,
}


def main(words: Sequence[str] | None = None) -> int:
    options = arguments.parser().parse_args(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"dropreg: warning: {message}")
            return _COMMANDS[options.command](options)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None
        return 141
    except (ValueError, OSError, FloatingPointError) as error:
        _say(f"dropreg: {error}")
        return 2
    except MemoryError:
        _say("dropreg: there is not enough memory for this input")
        return 2
    except KeyboardInterrupt:
        return 130


def console() -> int:
    """For a process of its own, where collecting the libraries' objects would take a second."""
    gc.set_threshold(100_000)
    status = main()
    gc.freeze()
    return status
