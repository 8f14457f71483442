"""Reading an experiment from TOML. Every error names its field."""

import inspect
import re
import runpy
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from attnfield.simulator import synthetic
from attnfield.simulator.synthetic import Head, Language, Markov, Part, SyntheticModel
from attnfield.studies.simulate.experiment import SIZES, Experiment, Value, swept_values
from attnfield.studies.simulate.measures import Measure, measure_of
from attnfield.studies.simulate.sizes import parse_toml
from attnfield.theory.core.arguments import finite_number
from attnfield.theory.core.errors import AttnfieldError

Kinds = dict[str, Callable[..., Any]]

LANGUAGES: Kinds = {
    "zipf": synthetic.Zipf,
    "markov": Markov,
    "random-markov": Markov.random,
    "topics": synthetic.Topics,
    "repeated": synthetic.Repeated,
    "induction": synthetic.Induction,
}
PARTS: Kinds = {
    "uniform": synthetic.UniformPairs,
    "block": synthetic.BlockPairs,
    "low-rank": synthetic.LowRankPairs,
    "matrix": synthetic.MatrixPairs,
    "lag-decay": synthetic.LagDecay,
    "lag-peak": synthetic.LagPeak,
    "lag-profile": synthetic.LagProfile,
    "sink": synthetic.StartSink,
    "induction": synthetic.InductionMatch,
    "content": synthetic.Content,
    "noise": synthetic.Noise,
}
MODEL_STRENGTHS = ("mlp", "positional")
_STRICT = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _HeadSpec(BaseModel):
    model_config = _STRICT
    layer: int | None = Field(None, ge=0)
    parts: list[dict[str, Any]] = []


class _SweepSpec(BaseModel):
    model_config = _STRICT
    over: str
    values: list[Any]


class _Spec(BaseModel):
    model_config = _STRICT
    language: dict[str, Any]
    model: dict[str, Any] = {}
    heads: list[_HeadSpec] = Field(min_length=1)
    sweep: Any = None
    measure: Any = "kernel"
    windows: int = Experiment.windows
    context: int = Experiment.context
    seed: int = Experiment.seed


def read_spec(source: Path | str | dict[str, Any]) -> Experiment:
    """A TOML file, or its contents as a dict. A user's own files are looked for beside it."""
    folder = Path() if isinstance(source, dict) else Path(source).parent
    with _naming(""):
        spec = _Spec.model_validate(
            source if isinstance(source, dict) else _read_toml(Path(source))
        )
    builder = _Builder(spec, folder)
    builder.try_parts(builder.bare_model({}))
    axes = _axes(spec.sweep, builder.parameters())
    options = spec.model_dump(include={"windows", "context", "seed"})
    options["measure"] = builder.measure()
    if not axes:
        return Experiment(builder.language(), builder.model(), **options)
    if len(axes) == 1 and (over := next(iter(axes))) in builder.strengths():
        options |= {"sweep": axes[over], "swept": f"strength of {over}"}
        return Experiment(builder.language(), lambda s: builder.model(**{over: s}), **options)
    return Experiment(builder.language, builder.model, sweep=axes, **options)


def _axes(sweep: Any, parameters: list[str]) -> dict[str, list[Value]]:
    """`sweep` is a table, a list of one or two, or None."""
    tables = [] if sweep is None else sweep if isinstance(sweep, list) else [sweep]
    axes: dict[str, list[Value]] = {}
    for index, table in enumerate(tables):
        with _naming(f"sweep[{index}]" if isinstance(sweep, list) else "sweep"):
            axis = _SweepSpec.model_validate(table)
            if axis.over not in parameters:
                raise AttnfieldError(
                    f"over must be one of {', '.join(parameters)}, not {axis.over!r}"
                )
            if axis.over in axes:
                raise AttnfieldError(f"over names {axis.over} a second time")
            axes[axis.over] = swept_values("values", axis.values)
    return axes


class _Builder:
    """Makes a spec's objects anew at each point, whose values replace those in its tables.

    A point's keys are "language.KEY", "model.KEY" and "PART.KEY". A part's name alone is its
    strength, and the model's strengths may go without "model.".
    """

    def __init__(self, spec: _Spec, folder: Path):
        self.spec, self._folder, self._run = spec, folder, cache(runpy.run_path)

    def language(self, **point: Value) -> Language:
        with _naming("language"):
            options = self.spec.language | _within("language", point)
            return _call(self._maker(options.pop("kind", ""), LANGUAGES, Language), options)

    def bare_model(self, point: dict[str, Value], heads: Any = None) -> SyntheticModel:
        types = self.language(**point).types
        options = self.spec.model | _within("model", point)
        options |= {name: point[name] for name in MODEL_STRENGTHS if name in point}
        with _naming("model"):
            return _call(SyntheticModel, options, types=types, heads=heads or Head())

    def model(self, **point: Value) -> SyntheticModel:
        layers, heads = self.bare_model(point).architecture.layers, []
        for index, head in enumerate(self.spec.heads):
            if (head.layer or 0) >= layers:
                raise AttnfieldError(
                    f"heads[{index}].layer must be less than model.layers, {layers}"
                )
            heads.append(Head(*(self._part(index, n, point) for n in range(len(head.parts)))))
        placed = list(zip(heads, self.spec.heads, strict=True))
        by_layer = [[h for h, table in placed if table.layer in (None, k)] for k in range(layers)]
        if not all(by_layer):
            raise AttnfieldError(f"heads has none for layer {by_layer.index([])}")
        return self.bare_model(point, by_layer)

    def measure(self) -> Any:
        """A built-in's name, or "file.py:function", alone or as the `kind` of a table."""
        given = self.spec.measure
        options = dict(given) if isinstance(given, dict) else {"kind": given}
        kind = options.pop("kind", "")
        if not isinstance(kind, str) or ".py:" not in kind:
            measure_of(given)
            return given
        found = self._from_file("measure", kind)
        if not callable(found) and not isinstance(found, Measure):
            raise AttnfieldError(f"measure names {kind}, which is no function")
        function, label = measure_of(found)
        with _naming("measure"):
            _require_options(function, options, list(inspect.signature(function).parameters)[:3])
        return Measure(partial(function, **options), label)

    def try_parts(self, bare: SyntheticModel) -> None:
        """Each alone and switched on, so that a fault is reported under its own field."""
        for index, head in enumerate(self.spec.heads):
            for number in range(len(head.parts)):
                part = self._part(index, number, {})
                part.strength = 1.0
                with _naming(f"heads[{index}].parts[{number}]"):
                    trial = SyntheticModel(bare.types, Head(part), width=bare.architecture.width)
                    trial.forward(synthetic.Zipf(bare.types).sample(2, 3))

    def strengths(self) -> list[str]:
        names = {_name(table) for head in self.spec.heads for table in head.parts}
        return sorted({*MODEL_STRENGTHS, *names} - {*SIZES})

    def parameters(self) -> list[str]:
        """All that a sweep can name."""
        tables = [*head.parts for head in self.spec.heads]
        makers = [(_name(table), self._maker(table["kind"], PARTS, Part)) for table in tables]
        language = self._maker(self.spec.language["kind"], LANGUAGES, Language)
        keys = {
            f"{name}.{key}"
            for name, maker in [*makers, ("language", language), ("model", SyntheticModel)]
            for key in inspect.signature(maker).parameters
        }
        return [*self.strengths(), *SIZES, *sorted(keys - {"model.types", "model.heads"})]

    def _part(self, head: int, number: int, point: dict[str, Value]) -> Part:
        table = self.spec.heads[head].parts[number]
        with _naming(f"heads[{head}].parts[{number}]"):
            maker, name = self._maker(table.get("kind", ""), PARTS, Part), _name(table)
            options = {key: value for key, value in table.items() if key not in ("kind", "name")}
            part = _call(maker, options | _within(name, point))
            if name in point and name not in SIZES:
                part.strength = finite_number("strength", point[name])  # type: ignore[arg-type]
        return part

    def _maker(self, kind: Any, kinds: Kinds, base: type) -> Callable[..., Any]:
        """`kind` is one of `kinds`, or "file.py:Class" for a user's own subclass of `base`."""
        if str(kind) in kinds:
            return kinds[kind]
        if ".py:" not in str(kind):
            raise AttnfieldError(f"kind must be {', '.join(kinds)} or file.py:Class, not {kind!r}")
        found = self._from_file("kind", str(kind))
        if not (inspect.isclass(found) and issubclass(found, base)) or inspect.isabstract(found):
            raise AttnfieldError(f"kind names {kind}, which is no complete {base.__name__}")
        return found

    def _from_file(self, key: str, reference: str) -> Any:
        file, _, name = reference.rpartition(":")
        if not (path := self._folder / file).is_file():
            raise AttnfieldError(f"{key} names {path}, which is not a file")
        return self._run(str(path)).get(name)


def _name(part: dict[str, Any]) -> str:
    """A part's name is its kind unless it is given one."""
    return str(part.get("name", part["kind"]))


def _within(table: str, point: dict[str, Value]) -> dict[str, Value]:
    places = ((*name.rpartition("."), value) for name, value in point.items())
    return {key: value for owner, _, key, value in places if owner == table}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return parse_toml(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise AttnfieldError(f"cannot read {path}: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise AttnfieldError(f"{path} is not TOML in UTF-8: {error}") from None


def _call(function: Callable[..., Any], options: dict[str, Any], **given: object) -> Any:
    _require_options(function, options, list(given))
    return function(**options, **given)


def _require_options(
    function: Callable[..., Any], options: dict[str, Any], given: list[str]
) -> None:
    """The function's signature, less the parameters that are `given`, is the table's schema."""
    known = {k: v for k, v in inspect.signature(function).parameters.items() if k not in given}
    for key, value in options.items():
        if key not in known:
            raise AttnfieldError(f"{key} is an unknown key: the keys are {', '.join(known)}")
        if (hint := known[key].annotation) in (int, float, bool, str, int | None):
            with _naming(key):
                _adapter(hint).validate_python(value)
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in options:
            raise AttnfieldError(f"{key} is missing")


@cache
def _adapter(hint: Any) -> TypeAdapter:
    return TypeAdapter(hint, config=_STRICT)


@contextmanager
def _naming(field: str) -> Iterator[None]:
    """Put `field` before an error, whose message begins with the name of what lies inside it."""
    try:
        yield
    except ValidationError as error:
        # A misspelt key also leaves one missing, and the spelling is the better clue.
        first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        path = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in first["loc"])
        reason = {
            "extra_forbidden": "is an unknown key",
            "missing": "is missing",
            "model_type": "should be a table",
        }.get(first["type"], re.sub(r"^\w+ ", "", first["msg"]))
        raise AttnfieldError(f"{field}{path} {reason}".lstrip(".")) from None
    except AttnfieldError as error:
        raise AttnfieldError(f"{field}.{error}" if field else str(error)) from None
