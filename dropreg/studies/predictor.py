"""A fitted model together with the names of its columns and classes."""

import dataclasses
from pathlib import Path

from dropreg.core.aliases import PathLike
from dropreg.data.cells import Dialect
from dropreg.data.columns import Feature
from dropreg.studies.scores import Classes, Numbers, Scoring, usual_positive
from dropreg.training import storage
from dropreg.training.fitted import Fitted

MODEL_FILE = "model.npz"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictor:
    """Saved as an ordinary model file with one more entry, so `dropreg.load` opens it too.

    Attributes:
        classes: Empty for a numeric target.
        positive: Of two classes, the index of the one whose share that is found is the sensitivity.
        dialect: How the training file was read.
    """

    fitted: Fitted
    features: list[Feature]
    classes: list[str]
    target: str
    positive: int | None
    dialect: Dialect

    @property
    def scoring(self) -> Scoring:
        if self.classes:
            return Classes(self.classes, self.positive)
        return Numbers(self.fitted.model.objective.activation == "exp")

    @property
    def inputs(self) -> list[str]:
        return [name for feature in self.features for name in feature.inputs]

    def save(self, path: PathLike) -> None:
        header, arrays = self.fitted.pack()
        names = {name: value for name, value in vars(self).items() if name != "fitted"}
        storage.write(path, "model", header | {"names": names}, arrays)


def as_predictor(model: Predictor | PathLike) -> Predictor:
    """The model itself, or the one in a results folder or a model file."""
    if isinstance(model, Predictor):
        return model
    path = Path(model, MODEL_FILE) if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no model at {path}; train or compare saves one with --out"
        )
    with storage.reading(path, "model") as (header, arrays):
        fitted, names = Fitted.unpack(header, arrays), header.get("names")
        if names is not None:
            features = [
                Feature(name, *(None if part is None else tuple(part) for part in parts))
                for name, *parts in names["features"]
            ]
            dialect = (
                Dialect(*names["dialect"]) if "dialect" in names else Dialect(first_format=True)
            )
            positive = names.get("positive", usual_positive(names["classes"], None))
            return Predictor(fitted, features, names["classes"], names["target"], positive, dialect)
    raise ValueError(f"{path} was fitted to bare arrays, so it has no column names to match")
