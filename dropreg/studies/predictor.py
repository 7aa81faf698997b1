"""A fitted model together with the names of its columns and classes."""

import dataclasses
from pathlib import Path

from dropreg.data.columns import Feature
from dropreg.training import storage
from dropreg.training.fitted import Fitted

MODEL_FILE = "model.npz"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Classifier:
    """Saved as an ordinary model file with one more entry, so `dropreg.load` opens it too."""

    fitted: Fitted
    features: list[Feature]
    classes: list[str]
    target: str

    def save(self, path: storage.PathLike) -> None:
        header, arrays = self.fitted.pack()
        names = {"features": self.features, "classes": self.classes, "target": self.target}
        storage.write(path, "model", header | {"names": names}, arrays)


def as_classifier(model: Classifier | storage.PathLike) -> Classifier:
    """The model itself, or the one in a results folder or a model file."""
    if isinstance(model, Classifier):
        return model
    path = Path(model, MODEL_FILE) if Path(model).is_dir() else Path(model)
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no model at {path}; train or compare saves one with --out"
        )
    header, arrays = storage.read(path, "model")
    if "names" not in header:
        raise ValueError(f"{path} was fitted to bare arrays, so it has no column names to match")
    names = header["names"]
    features = [
        Feature(name, *(None if part is None else tuple(part) for part in parts))
        for name, *parts in names["features"]
    ]
    return Classifier(Fitted.unpack(header, arrays), features, names["classes"], names["target"])
