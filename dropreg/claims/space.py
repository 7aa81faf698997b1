"""The instances that a search may try: within the ranges, under the assumption, and on the data."""

import dataclasses

import numpy as np

from dropreg.claims.supply import ScaledRows
from dropreg.claims.trials import Points, Trial, count, join, take
from dropreg.claims.variables import Labels, Sizes, by_instance

_STEERED, _STEERING_STEPS = 128, 300
# A step goes this far past the assumption's boundary, as a share of the way there.
_OVERSHOOT = 1.3


@dataclasses.dataclass
class SearchSpace:
    """With `data`, the variables x and y are random blocks of its rows, and are never moved.

    Attributes:
        drawn, met, steered: How many instances were drawn, how many of those met the assumption,
            and how many more were moved until they did.
    """

    trial: Trial
    rng: np.random.Generator
    data: ScaledRows | None = None
    drawn: int = 0
    met: int = 0
    steered: int = 0

    @property
    def free(self) -> list[str]:
        return [name for name in self.trial.variables if not (self.data and name in ("x", "y"))]

    def _rows(self, number: int, sizes: Sizes) -> Points:
        assert self.data is not None
        variables, (total, width) = self.trial.variables, self.data.x.shape
        shape = variables["x"].shape(sizes)
        rows, columns = (1, *shape)[-2:]
        if len(shape) not in (1, 2) or rows > total or columns > width:
            raise ValueError(f"x has shape {shape}, which data of {total} × {width} cannot fill")
        down, across = (
            self.rng.random((number, whole)).argsort(1)[:, :part]
            for whole, part in ((total, rows), (width, columns))
        )
        points = {"x": self.data.x[down[:, :, None], across[:, None]].reshape(number, *shape)}
        if "y" in variables:
            labels, shape = self.data.labels[down], variables["y"].shape(sizes)
            if np.prod(shape) != rows:
                labels = labels[..., None] == np.arange(self.data.labels.max() + 1)
            if labels[0].size != np.prod(shape):
                raise ValueError(
                    f"y has shape {shape}, which is not a label or a one-hot row for each row of x"
                )
            points["y"] = labels.reshape(number, *shape).astype(
                int if isinstance(variables["y"], Labels) else float
            )
        return points

    def check_defined(self, sizes: Sizes, is_order: bool) -> int:
        """Raises if the conjecture cannot be stated at these sizes. Gives its operations' count."""
        example = self.trial.draw(np.random.default_rng(0), 1, sizes)
        if self.data:
            example |= self._rows(1, sizes)
        if is_order:
            example["t"] = np.ones(1)
        return self.trial.traced(example).operations

    def draw(self, number: int, sizes: Sizes, awkward: bool = False) -> Points:
        """At most so many instances, all of which are allowed."""
        rng, points = self.rng, dict[str, np.ndarray]()
        for name in self.free:
            variable = self.trial.variables[name]
            values = variable.draw(rng, number, sizes)
            if awkward:
                ordinary = by_instance(rng.random(number) < 0.2, values)
                values = np.where(ordinary, values, variable.draw_awkward(rng, number, sizes))
            points[name] = values
        if awkward:
            points = self._copy_between(points, 0.15)
        if self.data:
            points |= self._rows(number, sizes)
        met = self.allows(points)
        self.drawn, self.met = self.drawn + number, self.met + int(met.sum())
        if self.trial.assumption is None or met.mean() > 0.5:
            return take(points, met)
        steered = self._steer(take(points, np.flatnonzero(~met)[:_STEERED]))
        self.steered += count(steered)
        return join(take(points, met), steered)

    def draw_coarse(self, number: int, sizes: Sizes) -> Points:
        """Instances with exact zeros and ties, and no near ones, which would pass for them."""
        points = self.draw(number, sizes, awkward=True)
        if not count(points):
            return points
        for name in self.free:
            variable = self.trial.variables[name]
            points[name] = variable.coarse(points[name])
            # Projecting blurs a tie, which could then slip past an assumption that excludes it.
            if variable.error and self.trial.assumption:
                points[name] = variable.draw(self.rng, count(points), sizes)
        return take(points, self.allows(points))

    def allows(self, points: Points) -> np.ndarray:
        met = self.trial.meets(points)
        for name in points.keys() - self.free:
            outside = np.abs(self.trial.variables[name].project(points[name]) - points[name]) > 1e-9
            met = met & ~outside.reshape(len(met), -1).any(1)
        return met

    def project(self, points: Points) -> Points:
        variables = self.trial.variables
        return points | {name: variables[name].project(points[name]) for name in self.free}

    def between(self, starts: Points, ends: Points, shares: np.ndarray) -> Points:
        """That far from each start to its end. Labels and data stay as they are at the start."""
        moved = {
            name: starts[name] + by_instance(shares, starts[name]) * (ends[name] - starts[name])
            for name in self.free
            if self.trial.variables[name].continuous
        }
        return self.project(starts | moved)

    def near(self, point: Points, shares: np.ndarray) -> Points:
        """Instances on the way from this one to an ordinary one."""
        sizes = {
            axis: size
            for name, variable in self.trial.variables.items()
            for axis, size in zip(variable.axes, point[name].shape[1:], strict=True)
            if isinstance(axis, str)
        }
        starts = take(point, np.zeros(len(shares), int))
        return self.between(starts, self.trial.draw(self.rng, 1, sizes), shares)

    def _steer(self, points: Points) -> Points:
        """Newton's steps towards the assumption's boundary, and a little past it."""
        for _ in range(_STEERING_STEPS):
            met, distance, slopes = self.trial.distances(points)
            slopes = {name: np.nan_to_num(slopes[name]) for name in self.free if name in slopes}
            squares = sum(
                ((each**2).reshape(len(met), -1).sum(1) for each in slopes.values()), 0 * distance
            )
            moving = ~met & (squares > 1e-100) & (distance > 0)
            if not moving.any():
                break
            size = np.where(moving, _OVERSHOOT * distance / np.where(moving, squares, 1), 0)
            moved = self.project(
                points
                | {
                    name: points[name] - by_instance(size, each) * each
                    for name, each in slopes.items()
                }
            )
            points = {n: np.where(by_instance(moving, v), moved[n], v) for n, v in points.items()}
        return take(points, self.allows(points))

    def _copy_between(self, points: Points, share: float) -> Points:
        """Makes some instances' variables equal, or opposite, or nearly so."""
        rng, copied = self.rng, dict(points)
        for name in self.free:
            for other in (each for each in self.free if each < name):
                if (values := copied[other]).shape == points[name].shape:
                    number = len(values)
                    near = by_instance(rng.choice([0, 0, 1e-6, 1e-2], number), values)
                    twin = values * by_instance(rng.choice([1, 1, -1, 0.5], number), values)
                    twin = self.trial.variables[name].project(
                        twin + near * rng.normal(size=values.shape)
                    )
                    chosen = by_instance(rng.random(number) < share, values)
                    copied[name] = np.where(chosen, twin, copied[name])
        return copied

    def mutate(self, points: Points) -> Points:
        """Neighbours at any distance, some of which keep the ties that these have or make more."""
        rng, number, moved = self.rng, count(points), dict(points)
        first = rng.integers(max(len(self.free), 1), size=number)
        for place, name in enumerate(self.free):
            variable, values = self.trial.variables[name], points[name].reshape(number, -1)
            rows, entry = np.arange(number), rng.integers(values.shape[1], size=(2, number))
            own, other = (values[rows, each][:, None] for each in entry)
            one = np.arange(values.shape[1]) == entry[0][:, None]
            reach = 10 ** rng.uniform(-np.where(rng.random((number, 1)) < 0.7, 2.5, 8), -0.3)
            step = reach * (variable.high - variable.low) * rng.normal(size=values.shape)
            landmark = variable.landmarks(rng, (number, 1))
            choices = [
                values + step,
                values + one * step,
                values + (values == own) * step[:, :1],
                values * np.exp(4 * reach * rng.normal(size=(number, 1))),
                values * np.exp(4 * reach * rng.normal(size=values.shape)),
                np.where(one, other, values),
                np.where(one, landmark, values),
                np.where(one, -values, values),
            ]
            new = np.choose(rng.integers(len(choices), size=(number, 1)), choices)
            new = variable.project(new.reshape(points[name].shape))
            chosen = (first == place) | (rng.random(number) < 0.25)
            moved[name] = np.where(by_instance(chosen, new), new, points[name])
        return moved
