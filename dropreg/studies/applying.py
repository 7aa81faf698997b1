"""`predict` and `gap`: a saved model on a new file."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from dropreg.core.aliases import PathLike
from dropreg.core.checks import check_count, check_keep
from dropreg.core.devices import for_thread
from dropreg.core.progress import progress_bar
from dropreg.data.dataset import missing_code
from dropreg.data.matching import Samples, UnknownClassError, read_matching
from dropreg.penalty.breakdown import Breakdown, LayerPenalty, Place
from dropreg.penalty.gaps import inference_gap
from dropreg.penalty.layers import by_layer
from dropreg.penalty.prediction import mc_dropout
from dropreg.studies.predictor import Predictor, as_predictor
from dropreg.studies.ranges import check_scale, unusual_cells, wild_cells
from dropreg.studies.scores import RegressionScores, Scores, Scoring
from dropreg.training.fitted import Fitted
from dropreg.training.scaling import Standardize, slices


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """What the single network predicts for each sample.

    Attributes:
        classes: Their names; empty for a numeric target.
        outputs: Logits by class, or predictions, (n, 1).
        uncertainty: The deviation of the prediction, or of the predicted class's probability, over
            100 dropout masks. None if the model has no dropout and no `keep` was given.
        scores: On the samples that have a label, of which there are `scored`; or None.
    """

    ids: list[str]
    classes: list[str]
    outputs: np.ndarray
    uncertainty: np.ndarray | None
    notes: list[str]
    scoring: Scoring
    scores: Scores | RegressionScores | None
    scored: int

    @property
    def probabilities(self) -> np.ndarray | None:
        return special.softmax(self.outputs, 1) if self.classes else None

    @property
    def predicted(self) -> list[str] | list[float]:
        """Classes' names, or numbers."""
        return next(iter(self.scoring.columns(self.outputs).values())).tolist()

    def to_frame(self) -> pd.DataFrame:
        spread = {} if self.uncertainty is None else {"uncertainty": self.uncertainty}
        return pd.DataFrame({"id": self.ids} | self.scoring.columns(self.outputs) | spread)

    def to_dict(self) -> dict[str, Any]:
        columns: dict[str, Sequence[object]] = {
            "id": self.ids,
            "class" if self.classes else "prediction": self.predicted,
        }
        if self.probabilities is not None:
            columns["probabilities"] = self.probabilities.tolist()
        spread = self.uncertainty
        columns["uncertainty"] = [None] * len(self.ids) if spread is None else spread.tolist()
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        scores = {"scored": self.scored, **self.scores._asdict()} if self.scores else {}
        return {"classes": self.classes, "notes": self.notes, **scores, "predictions": rows}

    def __repr__(self) -> str:
        return repr(self.to_frame()) + (f"\n\n{self.scores}" if self.scores else "")


def _samples(
    model: Predictor, source: PathLike, any_scale: bool = False, **options: Any
) -> tuple[Fitted, Samples]:
    """The file's samples, and the model set to read that file's code for missing values."""
    fitted = model.fitted
    assert fitted.scaling is not None
    exact, means = fitted.origin is not None, np.asarray(fitted.scaling.offset)
    samples = read_matching(source, model.features, model.dialect, exact, means, **options)
    if samples.x.dtype == np.int8 and fitted.scaling.missing == "nan":
        x = np.where(samples.x == missing_code(samples.x), np.float32(np.nan), samples.x)
        samples = dataclasses.replace(samples, x=x)
    if not any_scale:
        check_scale(model, samples.x)
    samples.notes.extend(wild_cells(model, samples.x, samples.ids))
    samples.notes.extend(unusual_cells(model, samples.x, samples.ids, any_scale))
    code = Standardize(missing=missing_code(samples.x)).code
    scaling = dataclasses.replace(fitted.scaling, missing=code)
    return dataclasses.replace(fitted, scaling=scaling), samples


def predict(
    model: Predictor | PathLike,
    source: PathLike,
    *,
    keep: float | None = None,
    labels: PathLike | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Predictions:
    """Predicts the samples in a file, matching columns by name and SNPs by id and allele.

    Args:
        model: A study's `model`, or the folder that it was saved to.
        source: A file of any kind that `read` takes. If it holds the target, it is scored.
        labels: A second file that holds the target, joined on sample ids.
        keep: The dropout behind `uncertainty`; the model's own by default.
        seed: Sets the masks.
        progress: Show a bar; by default, only on a terminal.
        **options: `sheet`, `decimal` and `id_column` as for `read`. Each of the others replaces an
            error: `allow_missing` imputes the columns that cannot be matched, `same_strand` recodes
            A/T and C/G SNPs by their letters, and `any_scale` takes columns on another scale.

    Returns:
        `Predictions`, with a row for each sample.

    Example:
        >>> import dropreg
        >>> from dropreg import predict
        >>> study = dropreg.train(dropreg.read("iris"), regularizer=dropreg.Regularizer(l2=0.01))
        >>> predict(study.model, "iris").predicted[0]
        'setosa'
    """
    model = as_predictor(model)
    key = jax.random.key(check_count("seed", seed, 0))
    fitted, samples = _samples(model, source, **options)
    scoring, scores, scored = model.scoring, None, 0
    outputs = scoring.outputs(fitted.host_logits(samples.x))
    try:
        truth = samples.truth(model.target, model.classes, labels, options.get("id_column"))
    except UnknownClassError as error:
        truth = None
        samples.notes.append(f"there are no scores, since {error}")
    if truth is not None:
        known = ~np.isnan(truth)
        scores, scored = scoring.score(outputs[known], truth[known]), int(known.sum())
    uncertainty = None
    if fitted.keep if keep is None else check_keep(keep) < 1:
        blocks = progress_bar(
            progress, iterable=slices(len(samples.x), max(samples.x.shape[1] // 8, 128))
        )
        spread = partial(mc_dropout, key, fitted, keep=keep)
        spreads = np.sqrt(np.concatenate([spread(samples.x[rows]).variance for rows in blocks]))
        column = np.minimum(outputs.argmax(1), spreads.shape[1] - 1)
        uncertainty = spreads[np.arange(len(spreads)), column].astype(float)
    return Predictions(
        samples.ids, model.classes, outputs, uncertainty, samples.notes, scoring, scores, scored
    )


def gap(
    model: Predictor | PathLike,
    source: PathLike,
    *,
    keep: float | None = None,
    labels: PathLike | None = None,
    num_samples: int = 256,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """The penalty, L2 gap and inference gap of a saved model, in all and by layer.

    The loss is taken against the file's column of targets, or that of a second file. Without
    either, it is taken against the model's own outputs.

    Args:
        model, source, labels, seed: As for `predict`.
        keep: The model's own by default, or 0.8 if it has no dropout.
        num_samples: The masks per example, where no exact value is within reach.
        **options: As for `predict`.

    Returns:
        The mapping that the command prints as JSON. Its fields are listed in :doc:`/docs/commands`.

    Example:
        >>> import dropreg
        >>> from dropreg import gap
        >>> study = dropreg.train(dropreg.read("iris"), regularizer=dropreg.Regularizer(l2=0.01))
        >>> found = gap(study.model, "iris", keep=0.9)
        >>> found["penalty"] > 0, found["stderr"]
        (True, 0.0)
    """
    model = as_predictor(model)
    key = jax.random.key(check_count("seed", seed, 0))
    fitted, samples = _samples(model, source, **options)
    notes = list(samples.notes)
    if keep is None and not fitted.keep:
        notes.append("the model has no dropout of its own, so keep is 0.8")
        keep = 0.8
    single = np.asarray(fitted.outputs(samples.x))
    truth = samples.truth(model.target, model.classes, labels, options.get("id_column"))
    y, weights = single, None
    if truth is None:
        notes.append(
            f"there are no labels in {model.target!r}, so the model's own predictions serve"
        )
    else:
        weights, y = ~np.isnan(truth), np.nan_to_num(truth).astype(int if model.classes else float)
        if unlabelled := np.count_nonzero(~weights):
            notes.append(f"{unlabelled} samples have no label, and are left out of the penalty")

    effort: dict[str, Any] = {"keep": keep, "num_samples": num_samples}
    with ThreadPoolExecutor(1) as pool:  # so that the two programs compile side by side
        pending = pool.submit(for_thread(inference_gap), fitted, samples.x, key=key, **effort)
        table = by_layer(key, fitted, samples.x, y, weights=weights, **effort)
    outputs = pending.result()
    top = np.arange(len(single)), single.argmax(1)
    # For one output, the predicted class may be the one that it does not name.
    sign = np.where(single[top] < 0.5, -1, 1) if model.classes and single.shape[1] == 1 else 1
    total, rates = table.total, set(table.keep.values())
    return {
        "samples": len(single),
        "keep": rates.pop() if len(rates) == 1 else table.keep,
        "labels": "predicted" if truth is None else "file",
        "classes": model.classes,
        "penalty": total.penalty,
        "strength": total.strength,
        "l2": total.l2,
        "anisotropy": total.second_order - total.l2,
        "nonlinearity": total.penalty - total.second_order,
        "stderr": total.stderr,
        "second_order_stderr": total.second_order_stderr,
        "l2_stderr": total.l2_stderr,
        "l2_gap": total.penalty - total.l2,
        "inference_gap": float(np.mean(sign * np.asarray(outputs.gap)[top])),
        "inference_gap_taylor": float(np.mean(sign * np.asarray(outputs.taylor)[top])),
        "inference_gap_stderr": float(
            np.linalg.norm(np.asarray(outputs.stderr)[top]) / len(single)
        ),
        "layers": [
            {
                "layer": name,
                "keep": table.keep[name],
                "kind": table.places[name].kind,
                "match": table.places[name].match,
                **part._asdict(),
            }
            for name, part in table.sites.items()
        ],
        "interaction": table.interaction,
        "interaction_stderr": table.interaction_stderr,
        "notes": notes,
    }


def layer_table(found: dict[str, Any]) -> Breakdown:
    """The table in a result of `gap`."""
    layers = {each["layer"]: each for each in found["layers"]}
    total = found | {"second_order": found["l2"] + found["anisotropy"]}
    *sites, overall = (
        LayerPenalty(*(each[field] for field in LayerPenalty._fields))
        for each in (*layers.values(), total)
    )
    keeps = {name: each["keep"] for name, each in layers.items()}
    places = {name: Place(name, each["kind"], each["match"], name) for name, each in layers.items()}
    return Breakdown(keeps, dict(zip(layers, sites, strict=True)), overall, places)
