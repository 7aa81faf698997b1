"""Users' files of conjectures, and saved counterexamples."""

import hashlib
import re
import runpy
import sys
import sysconfig
import traceback
from pathlib import Path

import jax

from dropreg.claims.conjectures import Conjecture
from dropreg.claims.instances import Instance
from dropreg.core.aliases import PathLike
from dropreg.training import storage

_KIND = "counterexample"
_FIELDS = "source", "keep", "activation", "loss"
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
    str(Path(__file__).parents[1]),
    "<frozen",
)
_HINTS: dict[type | tuple[type, ...], str] = {
    jax.errors.TracerBoolConversionError: "A Python if, and, or, min or max cannot test a "
    "variable. Use jnp.where, & and |, or jnp.maximum, and state a hypothesis with assume=.",
    (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError): "NumPy, SciPy and "
    "math cannot take a variable. Use jax.numpy and jax.scipy in their place.",
}


def describe_error(error: BaseException) -> str:
    """Its first line, and the last place in the user's own code that it passed through."""
    message = str(error).strip().partition("\n")[0]
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if not each.filename.startswith(_LIBRARIES)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    hint = next((f" {hint}" for kind, hint in _HINTS.items() if isinstance(error, kind)), "")
    return f"{type(error).__name__}: {message}{place}{hint}"


def load_conjectures(path: Path) -> list[Conjecture]:
    """Runs a Python file, which can import its neighbours, and collects its conjectures."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        names = runpy.run_path(str(path), run_name="dropreg_conjectures")
    except (Exception, SystemExit) as error:
        raise ValueError(f"{path} could not be run: {describe_error(error)}") from error
    finally:
        sys.path.remove(folder)
    groups = [value if isinstance(value, list | tuple) else [value] for value in names.values()]
    found = [each for group in groups for each in group if isinstance(each, Conjecture)]
    if not found:
        raise ValueError(
            f"{path} defines no conjecture; decorate a function with claims.identity(...), "
            "claims.inequality(...) or claims.order(...)"
        )
    return found


def save_counterexample(folder: PathLike, name: str, instance: Instance) -> Path:
    """Named by its content, so that it can replace nothing but a copy of itself."""
    header = {"claim": name} | {field: getattr(instance, field) for field in _FIELDS}
    content = repr((header, {key: each.tolist() for key, each in instance.arrays.items()}))
    stem = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:60] or "conjecture"
    path = Path(folder) / f"{stem}-{hashlib.sha256(content.encode()).hexdigest()[:10]}.npz"
    storage.write(path, _KIND, header, {f"arrays/{k}": v for k, v in instance.arrays.items()})
    return path


def load_counterexample(path: PathLike) -> tuple[str, Instance]:
    """The claim's name, and the instance."""
    with storage.reading(path, _KIND) as (header, arrays):
        arrays = {name.removeprefix("arrays/"): values for name, values in arrays.items()}
        return header["claim"], Instance(arrays=arrays, **{name: header[name] for name in _FIELDS})
