"""`predict` and `gap`: a saved model on a new file."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from dropreg.core.checks import check_count, check_keep
from dropreg.core.progress import progress_bar
from dropreg.core.targets import IGNORED
from dropreg.data.dataset import missing_code
from dropreg.data.matching import Samples, read_matching
from dropreg.penalty.gaps import inference_gap
from dropreg.penalty.layers import Breakdown, LayerPenalty, by_layer
from dropreg.penalty.prediction import mc_dropout
from dropreg.studies.classifier import Classifier, as_classifier
from dropreg.studies.scores import class_logits
from dropreg.training.fitted import Fitted
from dropreg.training.scaling import Standardize, slices
from dropreg.training.storage import PathLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """Classes and probabilities from the single network, for each sample.

    `uncertainty` is the deviation of the predicted class's probability over 100 dropout masks, or
    None if the model has no dropout and no `keep` was given.
    """

    ids: list[str]
    classes: list[str]
    probabilities: np.ndarray
    uncertainty: np.ndarray | None
    notes: list[str]

    @property
    def predicted(self) -> list[str]:
        return [self.classes[index] for index in self.probabilities.argmax(1)]

    def to_frame(self) -> pd.DataFrame:
        columns: dict[str, Any] = {"id": self.ids, "class": self.predicted}
        columns |= {f"P({name})": self.probabilities[:, i] for i, name in enumerate(self.classes)}
        if self.uncertainty is not None:
            columns["uncertainty"] = self.uncertainty
        return pd.DataFrame(columns)

    def to_dict(self) -> dict[str, Any]:
        spreads = [None] * len(self.ids) if self.uncertainty is None else self.uncertainty.tolist()
        rows = zip(self.ids, self.predicted, self.probabilities.tolist(), spreads, strict=True)
        fields = "id", "class", "probabilities", "uncertainty"
        predictions = [dict(zip(fields, row, strict=True)) for row in rows]
        return {"classes": self.classes, "notes": self.notes, "predictions": predictions}

    def __repr__(self) -> str:
        return repr(self.to_frame())


def _samples(
    model: Classifier, source: PathLike, options: dict[str, Any]
) -> tuple[Fitted, Samples]:
    """The file's samples, and the model set to read that file's code for missing values."""
    samples, fitted = read_matching(source, model.features, **options), model.fitted
    assert fitted.scaling is not None
    code = Standardize(missing=missing_code(samples.x)).code
    return dataclasses.replace(
        fitted, scaling=dataclasses.replace(fitted.scaling, missing=code)
    ), samples


def predict(
    model: Classifier | PathLike,
    source: PathLike,
    *,
    keep: float | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Predictions:
    """Predicts the samples in a file, matching columns by name and SNPs by id and allele.

    Args:
        model: A study's `model`, or the folder that it was saved to.
        source: A file of any kind that `read` takes. It needs no labels.
        keep: The dropout behind `uncertainty`; the model's own by default.
        seed: Sets the masks.
        progress: Show a bar; by default, only on a terminal.
        **options: `sheet` and `decimal` as for `read`, and `allow_missing`, which imputes the
            model's columns that the file lacks in place of an error.
    """
    model = as_classifier(model)
    key = jax.random.key(check_count("seed", seed, 0))
    fitted, samples = _samples(model, source, options)
    probabilities = special.softmax(class_logits(np.asarray(fitted.logits(samples.x))), 1)
    uncertainty = None
    if fitted.keep if keep is None else check_keep(keep) < 1:
        blocks = progress_bar(
            progress, iterable=slices(len(samples.x), max(samples.x.shape[1] // 8, 128))
        )
        spread = partial(mc_dropout, key, fitted, keep=keep)
        spreads = np.sqrt(np.concatenate([spread(samples.x[rows]).variance for rows in blocks]))
        column = np.minimum(probabilities.argmax(1), spreads.shape[1] - 1)
        uncertainty = spreads[np.arange(len(spreads)), column].astype(float)
    return Predictions(samples.ids, model.classes, probabilities, uncertainty, samples.notes)


def gap(
    model: Classifier | PathLike,
    source: PathLike,
    *,
    keep: float | None = None,
    labels: PathLike | None = None,
    num_samples: int = 256,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """The penalty, L2 gap and inference gap of a saved model, in all and by layer.

    The loss is taken against the file's column of classes, or that of a second file `labels`.
    Without either, it is taken against the model's own predicted probabilities. `keep` defaults to
    the model's own, or to 0.8 if it has no dropout. `num_samples` masks per example are drawn
    where no exact value is within reach. Other arguments are those of `predict`.
    """
    model = as_classifier(model)
    key = jax.random.key(check_count("seed", seed, 0))
    fitted, samples = _samples(model, source, options)
    notes = list(samples.notes)
    if keep is None and not fitted.keep:
        notes.append("the model has no dropout of its own, so keep is 0.8")
        keep = 0.8
    single = np.asarray(fitted.outputs(samples.x))
    classes = samples.classes(model.target, model.classes, labels)
    if classes is None:
        notes.append(
            f"there are no labels in {model.target!r}, so the model's own predictions serve"
        )
    elif unlabelled := np.count_nonzero(classes < 0):
        notes.append(f"{unlabelled} samples have no label, and are left out of the penalty")
    y = single if classes is None else np.where(classes < 0, IGNORED, classes)

    table = by_layer(key, fitted, samples.x, y, keep=keep, num_samples=num_samples)
    outputs = inference_gap(fitted, samples.x, keep=keep, key=key, num_samples=num_samples)
    top = np.arange(len(single)), single.argmax(1)
    # For one output, the predicted class may be the one that it does not name.
    sign = np.where(single[top] < 0.5, -1, 1) if single.shape[1] == 1 else 1
    total, rates = table.total, set(table.keep.values())
    return {
        "samples": len(single),
        "keep": rates.pop() if len(rates) == 1 else table.keep,
        "labels": "predicted" if classes is None else "file",
        "penalty": total.penalty,
        "strength": total.strength,
        "l2": total.l2,
        "anisotropy": total.second_order - total.l2,
        "nonlinearity": total.penalty - total.second_order,
        "stderr": total.stderr,
        "l2_gap": total.penalty - total.l2,
        "inference_gap": float(np.mean(sign * np.asarray(outputs.gap)[top])),
        "inference_gap_taylor": float(np.mean(sign * np.asarray(outputs.taylor)[top])),
        "inference_gap_stderr": float(
            np.linalg.norm(np.asarray(outputs.stderr)[top]) / len(single)
        ),
        "layers": [
            {"layer": name, "keep": table.keep[name], **part._asdict()}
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
    return Breakdown(keeps, dict(zip(layers, sites, strict=True)), overall)
