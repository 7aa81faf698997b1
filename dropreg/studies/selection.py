"""`train` and `compare`: honest scores by cross-validation, then a model of all the data."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from dropreg.core.checks import check_count
from dropreg.data.dataset import Dataset
from dropreg.networks.network import layers_of
from dropreg.networks.regularizer import Regularizer
from dropreg.studies import defaults
from dropreg.studies.nesting import assemble, assess, left_out_folds
from dropreg.studies.predictor import Predictor
from dropreg.studies.ranges import wild_cells
from dropreg.studies.recalibration import Recalibration
from dropreg.studies.scores import (
    Classes,
    Numbers,
    Scoring,
    class_index,
    class_weights,
    usual_positive,
)
from dropreg.studies.study import Ranked, Study
from dropreg.studies.suspects import check_codes, wild_targets
from dropreg.studies.weights import weight_table
from dropreg.training.cohorts import Run
from dropreg.training.columns import Columns
from dropreg.training.cross_validation import assign_folds
from dropreg.training.fitting import check_data, fit_run
from dropreg.training.holdout import HeldOut, hold_out
from dropreg.training.response import Response
from dropreg.training.scaling import Standardize
from dropreg.training.setting import Setting
from dropreg.training.solving import largest_l1
from dropreg.training.workspace import Workspace

ClassWeights = str | Mapping[Any, float] | None


@dataclasses.dataclass(frozen=True)
class _Setup:
    """What all the candidates share."""

    data: Dataset
    base: Run
    solve: bool
    scoring: Scoring
    response: Response
    seed: int
    progress: bool | None

    @property
    def linear(self) -> bool:
        return len(layers_of(self.base.setting.model)) == 1

    def cross_validate(
        self, candidates: list[Run], folds: int, nested: bool
    ) -> tuple[np.ndarray, list[list[HeldOut]]]:
        """Each row's fold and, by candidate, the results in the order of `left_out_folds`."""
        data = self.data
        check_count("folds", folds, minimum=3 if nested else 2)
        names = np.array(data.classes)[data.y] if data.classes else None
        try:
            fold = assign_folds(self.seed, len(data.y), folds, names, data.groups)
        except ValueError as error:
            advice = "--no-groups if the rows are unrelated" if "groups" in str(error) else ""
            if not advice and all(name.lstrip("-")[:1].isdigit() for name in data.classes or "-"):
                advice = "--task regression if the target is a measurement"
            raise ValueError(f"{error}; give fewer --folds{advice and ', or '}{advice}") from None
        x, y = check_data(candidates, data.x, data.y)
        return fold, hold_out(
            candidates,
            x,
            y,
            fold,
            left_out_folds(folds, nested),
            curves=True,
            progress=self.progress,
            response=self.response,
            coefficients=self.linear,
        )

    def candidate(self, regularizer: Regularizer) -> Run:
        return defaults.candidate(self.data, self.base, regularizer, self.solve)

    def on_all_rows(self, candidates: list[Run]) -> list[Run]:
        """With L1 as the number that the model of all rows gets."""
        data, rows = self.data, np.arange(len(self.data.y))

        @cache
        def largest(scaler: Standardize | None) -> float:
            workspace = Workspace(data.x, data.y, scaler, rows, response=self.response)
            return largest_l1(self.base.setting.model, workspace, rows)

        def absolute(each: Run) -> Run:
            regularizer: Any = each.setting.regularizer
            l1 = float(f"{regularizer.l1 * largest(each.standardize):.2g}")
            return self.candidate(dataclasses.replace(regularizer, l1=l1))

        return [absolute(each) if each.relative_l1 else each for each in candidates]

    def outputs(self, results: list[HeldOut]) -> list[np.ndarray]:
        return [self.scoring.outputs(result.logits) for result in results]

    def conclude(
        self,
        chosen: Run,
        fold: np.ndarray,
        outputs: np.ndarray,
        results: list[HeldOut],
        recalibration: Recalibration | None = None,
        tried: Sequence[Run] = (),
    ) -> Study:
        if not np.isfinite(outputs).all():
            raise ValueError("training diverged, so there is no score; lower the learning rate")
        data, scaler = self.data, chosen.standardize
        assert scaler is not None
        fitted = fit_run(chosen, data.x, data.y, self.response, self.progress, tried)
        fitted = recalibration.fold_into(fitted) if recalibration else fitted
        if not any(any(feature[1:]) for feature in data.features):
            names = tuple(feature.name for feature in data.features)
            fitted = dataclasses.replace(fitted, columns=Columns(names))
        positive = self.scoring.positive if isinstance(self.scoring, Classes) else None
        model = Predictor(fitted, data.features, data.classes, data.target, positive, data.dialect)
        kernels = [result.coefficients for result in results if result.coefficients is not None]
        return Study(
            data,
            model,
            defaults.name(chosen) + ", recalibrated" * bool(recalibration),
            outputs,
            self.scoring.score(outputs, data.y, data.groups),
            [result.log.history() for result in results],
            self.seed,
            fold,
            weight_table(model, data, scaler, kernels) if kernels else None,
            wild_cells(model, data.x, data.ids) + wild_targets(data),
            self.response.class_weight,
        )


def _set_up(
    data: Dataset,
    model: str | Setting,
    class_weight: ClassWeights,
    positive: object,
    seed: int,
    progress: bool | None,
    options: dict[str, Any],
) -> _Setup:
    check_codes(data)
    shape = *data.x.shape, len(data.classes)
    setting = model if isinstance(model, Setting) else defaults.default_setting(model, *shape)
    if setting.patience or "patience" in options:
        raise ValueError("patience needs a validation set; use cross_validate or fit")
    if positive is not None and len(data.classes) != 2:
        raise ValueError("only a target of two classes has a positive one")
    activation = setting.model.objective.activation
    scoring: Scoring = Numbers(activation == "exp")
    response = Response(activation == "identity")
    if data.classes:
        index = usual_positive(data.classes, data.y)
        index = index if positive is None else class_index(data.classes, positive)
        response = Response(class_weight=class_weights(data.classes, class_weight))
        scoring = Classes(data.classes, index, response.class_weight)
    elif class_weight is not None:
        raise ValueError(f"the target {data.target!r} is numeric, so it has no classes to weight")
    elif activation not in ("identity", "exp") or setting.model.outputs != 1:
        raise ValueError(
            "a numeric target needs a model of one output, under squared or Poisson loss"
        )
    solve = isinstance(model, str) and options.keys() <= {"regularizer"}
    solve &= defaults.can_solve(setting, *data.x.shape)
    seed = check_count("seed", seed, minimum=0)
    base = Run(dataclasses.replace(setting, **options), jax.random.key(seed))
    return _Setup(data, base, solve, scoring, response, seed, progress)


def train(
    data: Dataset,
    model: str | Setting = "logistic",
    *,
    class_weight: ClassWeights = None,
    positive: object = None,
    folds: int = 5,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Cross-validates one model, then fits it to all the data.

    Args:
        data: From `read`.
        model: "logistic" or "linear", which both mean the linear model that suits the target;
            "mlp", "basic", "l1", "l2", "concat", "residual-concat"; or a `Setting`.
        class_weight: "balanced", or a mapping from some classes to the weights of their rows.
        positive: Of two classes, the one that sensitivity is about.
        folds: How many. They are stratified by class, and keep each group whole.
        seed: Sets the folds, weights and masks.
        progress: Show a bar; by default, only on a terminal.
        **options: Fields of `Setting` to change. Without a regularizer, "mlp" has keep 0.8, and
            a linear model's L2 is chosen as `compare` would. Any other field makes a linear model
            train by SGD, and its L2 is then 0.01.

    Returns:
        A `Study`, with the held-out scores and the model of all rows.

    Example:
        >>> from dropreg import Regularizer, read, train
        >>> study = train(read("iris"), regularizer=Regularizer(l2=0.01))
        >>> study.scores.accuracy > 0.9
        True
    """
    setup = _set_up(data, model, class_weight, positive, seed, progress, options)
    regularizer = setup.base.setting.regularizer
    if "regularizer" not in options and model in ("logistic", "linear", "mlp"):
        if setup.solve and folds > 2:
            path = [setup.candidate(Regularizer(l2=l2)) for l2 in defaults.l2_path(data)]
            return dataclasses.replace(_select(setup, path, folds), ranking=[])
        regularizer = Regularizer(keep=0.8) if model == "mlp" else Regularizer(l2=0.01)
    chosen = setup.candidate(regularizer)
    fold, (results,) = setup.cross_validate([chosen], folds, False)
    return setup.conclude(chosen, fold, assemble(fold, setup.outputs(results)), results)


def compare(
    data: Dataset,
    model: str | Setting = "logistic",
    *,
    regularizers: Sequence[Regularizer] | None = None,
    penalties: Sequence[str] | None = None,
    class_weight: ClassWeights = None,
    positive: object = None,
    folds: int = 5,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Ranks regularisers, picks one, and scores the picking by nested cross-validation.

    For each fold, the choice is made by cross-validation over the other folds alone.

    Args:
        data, model, class_weight, positive, folds, seed, progress: As for `train`.
        regularizers: The candidates, in place of the default ones.
        penalties: Among the default candidates, the routes to try in place of sampled masks. By
            default these are the ones that are quick.
        **options: Fields of `Setting` to change, other than the regulariser.

    Returns:
        A `Study`, whose `scores` are nested and whose `ranking` has every candidate.

    Example:
        >>> from dropreg import Regularizer, compare, read
        >>> candidates = [Regularizer(l2=100.0), Regularizer(l2=0.01)]
        >>> compare(read("breast_cancer"), regularizers=candidates).chosen
        'l2 0.01'
    """
    if "regularizer" in options or (regularizers is not None and not regularizers):
        raise ValueError("compare takes regularizers=, a list of at least one Regularizer")
    if isinstance(penalties, str) or (regularizers and penalties):
        raise ValueError("penalties is a list, and applies only to the default candidates")
    setup = _set_up(data, model, class_weight, positive, seed, progress, options)
    candidates = list(map(setup.candidate, regularizers or ()))
    candidates = candidates or defaults.default_candidates(data, setup.base, penalties, setup.solve)
    return _select(setup, candidates, folds)


def _select(setup: _Setup, candidates: list[Run], folds: int) -> Study:
    data, scoring = setup.data, setup.scoring
    fold, results = setup.cross_validate(candidates, folds, True)
    candidates = setup.on_all_rows(candidates)
    assessed = [assess(scoring, fold, data.y, setup.outputs(each)) for each in results]
    picks = np.argmin([each.inner_losses for each in assessed], axis=0)
    nested = np.stack([each.logits for each in assessed])[picks[fold], np.arange(len(fold))]

    order = np.argsort([each.loss for each in assessed], kind="stable")
    best, first = order[0], assessed[order[0]]
    study = setup.conclude(
        candidates[best], fold, nested, results[best][:folds], first.recalibration, candidates
    )
    sound = [index for index in order if np.isfinite(assessed[index].loss)]
    level = 0.05 / max(len(sound) - 1, 1)
    ranking = [
        Ranked(
            defaults.name(candidates[index])
            + (", recalibrated" if assessed[index].recalibration else ""),
            scoring.score(assessed[index].logits, data.y, data.groups),
            assessed[index].loss,
            int((picks == index).sum()),
            bool(
                scoring.chance_of_gap(first.logits, assessed[index].logits, data.y, data.groups)
                > level
            ),
        )
        for index in sound
    ]
    diverged = [defaults.name(candidates[index]) for index in order[len(sound) :]]
    return dataclasses.replace(study, ranking=ranking, diverged=diverged, nested=True)
