"""The result of `train` or `compare`, as text, JSON and a folder."""

import contextlib
import dataclasses
import itertools
import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dropreg.data.dataset import Dataset
from dropreg.studies.classifier import MODEL_FILE, Classifier
from dropreg.studies.scores import Scores
from dropreg.training.storage import PathLike

_COMPARISON_FILE = "comparison.png"


class Ranked(NamedTuple):
    """One candidate's plain cross-validation.

    Attributes:
        selection_loss: What the ranking goes by.
        picked: In how many outer folds the inner loop chose it.
        within_noise: Whether its accuracy cannot be told from the first candidate's.
    """

    name: str
    scores: Scores
    selection_loss: float
    picked: int
    within_noise: bool


def check_folder(folder: PathLike, overwrite: bool) -> None:
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise FileExistsError(f"{path} is a file, not a folder")
    if path.exists() and any(path.iterdir()) and not overwrite:
        raise FileExistsError(f"{path} is not empty; name another folder, or pass --overwrite")
    if not os.access(
        next(each for each in (path, *path.absolute().parents) if each.exists()), os.W_OK
    ):
        raise PermissionError(f"{path} cannot be written to")


def new_folder(stem: str) -> Path:
    """Makes the first of stem-1, stem-2, ... that does not exist, even beside other processes."""
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):
            (path := Path(f"{stem}-{number}")).mkdir()
            break
    return path


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Held-out scores, and a model of all the data.

    Attributes:
        data: The data set.
        model: The chosen candidate, fitted to all rows.
        chosen: Its name.
        logits: Each row's held-out logits by class; after `compare`, from the nested procedure.
        scores: Their scores.
        histories: The chosen candidate's learning curves in each fold.
        ranking: After `compare`, every candidate that did not diverge, best first.
    """

    data: Dataset
    model: Classifier
    chosen: str
    logits: np.ndarray
    scores: Scores
    histories: list[dict[str, np.ndarray]]
    seed: int
    ranking: list[Ranked] = dataclasses.field(default_factory=list)
    diverged: list[str] = dataclasses.field(default_factory=list)

    @property
    def confusion(self) -> np.ndarray:
        """Counts by true class (rows) and predicted class (columns)."""
        counts = np.zeros((len(self.data.classes),) * 2, int)
        np.add.at(counts, (self.data.y, self.logits.argmax(1)), 1)
        return counts

    @property
    def chance(self) -> float:
        """The accuracy of always naming the largest class."""
        return float(np.bincount(self.data.y).max() / len(self.data.y))

    def to_dict(self) -> dict[str, Any]:
        data, fitted = self.data, self.model.fitted
        ranking = [each._asdict() | each.scores._asdict() for each in self.ranking]
        return {
            "source": data.source,
            "target": data.target,
            "samples": len(data.x),
            "features": data.x.shape[1],
            "classes": data.classes,
            "notes": data.notes,
            "model": type(fitted.model).__name__,
            "regularizer": self.chosen,
            "options": fitted.options,
            "folds": len(self.histories),
            "seed": self.seed,
            "nested": bool(self.ranking),
            **self.scores._asdict(),
            "chance": self.chance,
            "confusion": self.confusion.tolist(),
            "ranking": [{k: v for k, v in each.items() if k != "scores"} for each in ranking],
            "diverged": self.diverged,
        }

    def __repr__(self) -> str:
        model, folds = type(self.model.fitted.model).__name__, len(self.histories)
        title = f"{model} with {self.chosen}, by {folds}-fold cross-validation:"
        if self.ranking:
            title = (
                f"Choosing {model}'s regulariser this way, by nested {folds}-fold cross-validation:"
            )
        verdict = f"always naming the largest class scores {self.chance:.1%}"
        if self.scores.accuracy_interval[0] <= self.chance:
            verdict += ", and the model is not clearly better"
        return "\n\n".join([*self._ranking_text(), f"{title}\n{self.scores}\n{verdict}"])

    def _ranking_text(self) -> list[str]:
        if not self.ranking:
            return []
        width = max(len(each.name) for each in self.ranking) + 2
        lines = [f"{'regulariser':<{width + 2}}accuracy  log loss   Brier  picked"]
        lines += [
            f"{'=' if each.within_noise else ' '} {each.name:<{width}}{each.scores.accuracy:>8.1%}"
            f"{each.scores.log_loss:>10.3f}{each.selection_loss:>8.4f}{each.picked:>8}"
            for each in self.ranking
        ]
        lines += [f"  {name:<{width}}diverged" for name in self.diverged]
        alike = sum(each.within_noise for each in self.ranking[1:])
        summary = (
            f"Chosen: {self.chosen}. {alike} of the other {len(self.ranking) - 1} (=) are within "
            "noise of it in accuracy.\nThe table's top score is optimistic; report the nested one."
        )
        return ["\n".join(lines), summary]

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        """Writes the model, results.json and the pictures. A folder in use needs `overwrite`."""
        from dropreg.studies import pictures  # matplotlib is slow to import

        check_folder(folder, overwrite)
        Path(folder).mkdir(parents=True, exist_ok=True)
        # Earlier results are replaced only once all the new ones exist.
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as name:
            staging = Path(name)
            self.model.save(staging / MODEL_FILE)
            (staging / "results.json").write_text(json.dumps(self.to_dict(), indent=2))
            pictures.learning_curves(
                self.histories, self.chosen.removesuffix(", recalibrated")
            ).savefig(staging / "learning-curves.png")
            pictures.confusion_matrix(self.confusion, self.data.classes).savefig(
                staging / "confusion.png"
            )
            if self.ranking:
                rows = [(each.name, each.scores, each.within_noise) for each in self.ranking]
                pictures.comparison(rows, self.scores).savefig(staging / _COMPARISON_FILE)
            elif overwrite:
                Path(folder, _COMPARISON_FILE).unlink(missing_ok=True)
            for file in staging.iterdir():
                file.replace(Path(folder, file.name))
