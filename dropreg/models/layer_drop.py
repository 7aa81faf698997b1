"""LayerDrop that a model decides in Python, as in `if torch.rand([]) < rate: continue`."""

from typing import NoReturn, Self

ON_THE_HOST = (
    "cannot measure the model's randomness: it draws numbers on the host. The only such draw that "
    "can be measured is `torch.rand([]) < rate`, where it decides whether a whole module runs"
)


class Coins:
    """Notes which modules a model runs only because of a toss, and what else it does.

    Attributes:
        skips: Whether every toss says to skip, or none.
        rate: That of a toss whose module has not begun yet.
        others: The operations outside those modules, which skipping must not change.
    """

    def __init__(self, skips: bool) -> None:
        self.skips, self.rate, self.any = skips, 0.0, False
        self.depth, self.others = 0, list[object]()

    def toss(self) -> "_Toss":
        return _Toss(self)

    def note(self, operation: object) -> None:
        if not self.depth:
            self.others.append(operation)

    def enter(self) -> float:
        """The rate at which the module that begins now is skipped."""
        rate, self.rate = self.rate, 0.0
        self.depth += bool(rate)
        return rate


class _Toss:
    """A uniform number that can only be compared with a rate."""

    def __init__(self, coins: Coins) -> None:
        self._coins = coins

    def item(self) -> Self:
        return self

    def __lt__(self, rate: float) -> bool:
        coins = self._coins
        coins.rate, coins.any = rate * (not coins.skips), coins.any or rate > 0
        return coins.skips and rate > 0

    def __ge__(self, rate: float) -> bool:
        return not self < rate

    __le__, __gt__ = __lt__, __ge__

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ValueError(ON_THE_HOST)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __float__ = __getattr__ = _refuse
