"""Times every public function and command, at a usual size and with ten times the rows.

Each function gets a fresh process, whose first call compiles; memory is that process's peak, so the
large size includes the small. A command's time is the whole process. Arguments choose by name.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timing import cold_and_warm, describe_machine, print_header, print_row
from trained_networks import MLP

import dropreg
from dropreg import penalty

ROWS = (1000, 10_000)


class Inputs:
    """Simulated data with 64 features, and models of it, each made when it is first wanted."""

    def __init__(self, rows: int, folder: str) -> None:
        rng = np.random.default_rng(0)
        self.x = rng.normal(size=(rows, 64)).astype("f")
        kernel = (rng.normal(size=(64, 1)) / 4).astype("f")
        self.y = (self.x @ kernel[:, 0] + rng.logistic(size=rows) > 0).astype(int)
        self.head = dropreg.Head(kernel, None, "sigmoid", "cross_entropy"), self.x, self.y
        self.key, self.folder, self.model = jax.random.key(0), Path(folder), dropreg.MLP((100,), 1)
        self.settings = [
            dropreg.Setting(self.model, epochs=10, regularizer=dropreg.Regularizer(keep=keep))
            for keep in (0.5, 0.7, 0.8, 0.9)
        ]

    @cached_property
    def net(self) -> tuple[Any, ...]:
        model = MLP((100, 100), 0.2)
        variables = jax.jit(model.init, static_argnums=2)(self.key, self.x[:1], False)
        return dropreg.from_flax(model, variables, loss="cross_entropy"), self.x, self.y

    @cached_property
    def file(self) -> str:
        path = self.folder / f"{len(self.x)}.csv"
        header = ",".join([*(f"x{index}" for index in range(64)), "y"])
        np.savetxt(path, np.column_stack([self.x, self.y]), "%.5g", ",", header=header, comments="")
        return str(path)

    @cached_property
    def fitted(self) -> dropreg.Fitted:
        return dropreg.fit(self.key, self.model, self.x, self.y, epochs=1)

    @cached_property
    def saved(self) -> Path:
        self.fitted.save(self.folder / "model.npz")
        return self.folder / "model.npz"

    @cached_property
    def stepper(self) -> tuple[Any, Any]:
        start, step = dropreg.make_step(self.model)
        return step, start(self.model.init(self.key, self.x[:1]))


def on_head(function: Callable[..., Any]) -> Callable[[Inputs], Any]:
    return lambda given: function(*given.head, keep=0.8)


# With what each needs made beforehand. The commands time read, train, compare, predict and gap.
FUNCTIONS: dict[str, tuple[str, Callable[[Inputs], Any]]] = {
    **{
        f"{name}, head": ("x", on_head(getattr(penalty, name)))
        for name in ("exact", "taylor", "gaussian", "bounds", "published_eq19")
    },
    "monte_carlo, head": ("x", lambda g: penalty.monte_carlo(g.key, *g.head, keep=0.8)),
    "l2_gap, head": ("x", on_head(dropreg.l2_gap)),
    "inference_gap, head": ("x", lambda g: dropreg.inference_gap(*g.head[:2], keep=0.8)),
    "from_flax, sites": (
        "net",
        lambda g: dropreg.from_flax(MLP((100, 100), 0.2), g.net[0].variables, loss="squared").sites(
            g.x
        ),
    ),
    "taylor, network": ("net", lambda g: penalty.taylor(*g.net)),
    "taylor_by_site, probed": ("net", lambda g: penalty.taylor_by_site(*g.net, key=g.key)),
    "gaussian, network": ("net", lambda g: penalty.gaussian(*g.net)),
    "monte_carlo, network": ("net", lambda g: penalty.monte_carlo(g.key, *g.net)),
    "l2_gap, network": ("net", lambda g: dropreg.l2_gap(*g.net, key=g.key)),
    "inference_gap, network": ("net", lambda g: dropreg.inference_gap(*g.net[:2], key=g.key)),
    "by_layer": ("net", lambda g: dropreg.by_layer(g.key, *g.net, num_samples=256)),
    "mc_dropout": ("net", lambda g: dropreg.mc_dropout(g.key, *g.net[:2])),
    "fit, 10 epochs": ("x", lambda g: dropreg.fit(g.key, g.model, g.x, g.y, epochs=10)),
    "sweep of 4": ("x", lambda g: dropreg.sweep(g.key, g.settings, g.x, g.y)),
    "cross_validate of 4": ("x", lambda g: dropreg.cross_validate(g.key, g.settings, g.x, g.y)),
    "make_step, a step": ("stepper", lambda g: g.stepper[0](g.key, g.stepper[1], g.x, g.y)),
    "load, Fitted.predict": ("saved", lambda g: dropreg.load(g.saved).predict(g.x)),
    "read": ("file", lambda g: dropreg.read(g.file, "y")),
    "DropoutClassifier.fit": ("x", lambda g: dropreg.DropoutClassifier().fit(g.x, g.y)),
}
COMMANDS = {
    "--help": "",
    "train": "{file} --target y --keep 0.8 --out {file}-model --overwrite",
    "predict": "{file}-model {file}",
    "gap": "{file}-model {file}",
    "compare": "{file} --target y --out {file}-compared --overwrite",
    "verify": "--data {file} --target y",
}


def measure(name: str, folder: str) -> None:
    """In the fresh process."""
    needs, function = FUNCTIONS[name]
    cells = []
    for rows in ROWS:
        given = Inputs(rows, folder)
        getattr(given, needs)
        cold, warm = cold_and_warm(lambda given=given: function(given), repeats=1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        cells += [f"{cold:.1f}", f"{warm * 1e3:,.0f}", f"{peak:.1f}"]
    print(json.dumps(cells))


def run_command(words: list[str]) -> list[str]:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "dropreg", *words],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"dropreg {' '.join(words)} failed")
    return [f"{time.perf_counter() - start:.2f}", "", f"{usage.ru_maxrss / 2**20:.1f}"]


def main(wanted: list[str]) -> None:
    print(describe_machine("flax"))
    print("Targets at 1,000 rows: a cold exact or monte_carlo in 2 s, predict in 2 s, and train")
    print("and gap in 5 s.")
    print_header(
        "call",
        *(
            f"{rows:,} rows: {unit}" if unit == "cold, s" else unit
            for rows in ROWS
            for unit in ("cold, s", "warm, ms", "GB")
        ),
    )
    with tempfile.TemporaryDirectory() as folder:
        file = cache(lambda rows: Inputs(rows, folder).file)
        for name in [*FUNCTIONS, *COMMANDS]:
            if wanted and not any(word in name for word in wanted):
                continue
            if name in FUNCTIONS:
                output = subprocess.check_output([sys.executable, __file__, "--one", name, folder])
                print_row(name, *json.loads(output))
            else:
                lines = ([name, *COMMANDS[name].format(file=file(rows)).split()] for rows in ROWS)
                print_row(
                    f"`dropreg {name}`", *(cell for words in lines for cell in run_command(words))
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(*sys.argv[2:])
    else:
        main(sys.argv[1:])
