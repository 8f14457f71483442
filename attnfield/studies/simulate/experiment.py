"""An experiment, and the points of its sweep."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from attnfield.simulator.synthetic import Language, SyntheticModel, sizes
from attnfield.simulator.synthetic.measure import SHARDS
from attnfield.studies.simulate.measures import Measure, MeasureFunction, measure_of
from attnfield.studies.simulate.sizes import require_within_limits
from attnfield.theory.core.arguments import finite_array, whole_number
from attnfield.theory.core.errors import AttnfieldError

Value = float | int | bool | str
Point = dict[str, Value]
SIZES = ("context", "windows")


class Setting(NamedTuple):
    """What is run at one point."""

    language: Language
    model: SyntheticModel
    measure: MeasureFunction
    windows: int
    context: int


@dataclass(frozen=True)
class Experiment:
    """A measure of a model on a language, at one point or over a sweep.

    Args:
        language: or a function that makes one from swept parameters.
        model: or a function that makes one from swept parameters.
        measure: a built-in's name, or your own: see `Measure`.
        sweep: one or two parameters' names, each with its values. `language`, `model` and `measure`
            are given those that they have a keyword for. "context" and "windows" set the sizes. A
            plain list is of strengths, which `model` takes as its one argument.
        swept: the axis label of a plain list.
        windows: drawn at each point.
        context: their length, with the start token.
        seed: of the windows.

    Examples:
        >>> from attnfield.simulator import synthetic as sy
        >>> from attnfield.studies.simulate import Experiment
        >>> def model(gain):
        ...     return sy.SyntheticModel(8, sy.Head(sy.InductionMatch(strength=gain)))
        >>> experiment = Experiment(sy.Zipf(8), model, "induction", {"gain": [0, 4]}, windows=64)
        >>> weak, strong = af.simulate(experiment).rows
        >>> strong["measured"] > weak["measured"]
        True
    """

    language: Language | Callable[..., Language]
    model: SyntheticModel | Callable[..., SyntheticModel]
    measure: str | Measure | MeasureFunction = "kernel"
    sweep: Sequence[float] | Mapping[str, Sequence[Value]] | None = None
    swept: str = "strength"
    windows: int = 2048
    context: int = 32
    seed: int = 0

    def axes(self) -> dict[str, list[Value]]:
        """The swept parameters' values, by the name of their column."""
        if self.sweep is None:
            return {}
        if not isinstance(self.sweep, Mapping):
            return {"strength": finite_array("sweep", self.sweep, ("n",)).tolist()}
        if not 1 <= len(self.sweep) <= 2:
            raise AttnfieldError(f"sweep must name one parameter or two, not {len(self.sweep)}")
        takers = self.language, self.model, measure_of(self.measure).rows
        for name in self.sweep:
            if name not in SIZES and not any(_takes(taker, name) for taker in takers):
                raise AttnfieldError(
                    f"sweep names {name!r}, which is not context or windows, nor a keyword of the "
                    "function given as language, model or measure"
                )
        return {name: swept_values(f"sweep[{name!r}]", v) for name, v in self.sweep.items()}

    def points(self) -> list[Point]:
        """Every point of the grid. Each value is tried first, so that a bad one shows at once."""
        axes = self.axes()
        count = int(np.prod([len(values) for values in axes.values()]))
        sizes.require_size("the number of points in the sweep", count, most=sizes.SWEEP_POINTS)
        first = {name: values[0] for name, values in axes.items()}
        tried = [first | {name: value} for name, values in axes.items() for value in values[1:]]
        for point in (first, *tried):
            self.at(point, count)
        return [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]

    def at(self, point: Point, count: int = 1) -> Setting:
        """Build and check one point.

        Args:
            point: a value for each swept parameter.
            count: the points in the sweep, which share the limits on size.
        """
        language, model = _given(self.language, point), _given(self.model, point)
        if point and not isinstance(self.sweep, Mapping):
            model = partial(self.model, point["strength"]) if callable(self.model) else None
        language, model = (_made(*named) for named in (("language", language), ("model", model)))
        if not isinstance(language, Language):
            raise AttnfieldError("language must be a Language, or with a sweep return one")
        if not isinstance(model, SyntheticModel):
            raise AttnfieldError("model must be a SyntheticModel, or with a sweep return one")
        if model.types != language.types:
            raise AttnfieldError(f"model has {model.types} types, language {language.types}")
        given: dict[str, Any] = {"windows": self.windows, "context": self.context} | point
        windows = whole_number("windows", given["windows"], low=SHARDS)
        context = whole_number(
            "context", given["context"], low=1 + (model.architecture.start_token is not None)
        )
        name = self.measure if isinstance(self.measure, str) else "own"
        require_within_limits(model, name, windows, context, count)
        return Setting(
            language, model, _given(measure_of(self.measure).rows, point), windows, context
        )


def swept_values(name: str, values: Any) -> list[Value]:
    """Plain Python values. Whole numbers stay whole."""
    is_list = isinstance(values, Sequence | np.ndarray) and not isinstance(values, str)
    if not is_list or not len(values):
        raise AttnfieldError(f"{name} should be a list of one value or more")
    sizes.require_size("the number of points in the sweep", len(values), most=sizes.SWEEP_POINTS)
    found = [value.item() if isinstance(value, np.generic) else value for value in values]
    for index, value in enumerate(found):
        if not isinstance(value, Value) or (isinstance(value, float) and not np.isfinite(value)):
            raise AttnfieldError(
                f"{name}[{index}] should be a finite number, a boolean or a string"
            )
    return found


def _takes(function: Any, name: str) -> bool:
    if not callable(function):
        return False
    parameters = inspect.signature(function).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _given(function: Any, point: Point) -> Any:
    """`function` with those of the point's values that it takes."""
    taken = {name: value for name, value in point.items() if _takes(function, name)}
    return partial(function, **taken) if taken else function


def _made(name: str, maker: Any) -> Any:
    if not callable(maker):
        return maker
    try:
        inspect.signature(maker).bind()
    except TypeError as error:
        raise AttnfieldError(f"{name} is a function that the sweep cannot call: {error}") from None
    return maker()
