"""Write docs/reference/ from the signatures and docstrings. `make reference` runs it."""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe

from attnfield.result import Result
from attnfield.theory.core.model import Model

FOLDER = Path(__file__).resolve().with_name("reference")
_WIDTH = 100
_NOTICE = "<!-- Written by `make reference`: edit the docstrings, not this file. -->"
_SETUP = "The examples share [one setup](README.md#setup-for-the-examples)."


def _exported(module: str) -> str:
    return " ".join(f"{module}.{name}" for name in import_module(f"attnfield.{module}").__all__)


def _plots() -> str:
    modules = pkgutil.iter_modules(import_module("attnfield.figures").__path__)
    return " ".join(
        f"figures.{module}.{name}"
        for _, module, _ in modules
        for name, member in vars(import_module(f"attnfield.figures.{module}")).items()
        if name.startswith("plot_") and member.__module__.endswith(f".{module}")
    )


# Names are within attnfield. The results that a call or a method returns follow it by themselves.
PAGES = {
    "Fields": "fit load info calibrate compare Field fields.binding.ModelOptions",
    "Inputs": "Corpus corpus.spool Prompts Group",
    "Rollouts": "analyze rollout error_budget",
    "Deviation": "deviation studies.deviation.detail.PromptDetail deviation_vectors reliance",
    "Circuits": "attribute substitute substitution_losses head_sweep function_vector "
    "studies.function_vector.study.Steering",
    "Training": "training over_revisions",
    "General": "result.Result AttnfieldError show_progress",
    "Figures": f"make_figures {_plots()}",
    "Experiments": "simulate "
    + " ".join(f"studies.simulate.{name}" for name in ("Experiment", "Measure", "row", "mean_row")),
    "Synthetic models": _exported("simulator.synthetic"),
    "Particles": _exported("simulator.particles"),
    "Closed forms": _exported("theory.closed_forms"),
    "Validation": f"validate {_exported('validation')}",
    "Property tests": _exported("testing"),
}
_NOT_CALLED = {"AttnfieldError", "Estimate", "Field", "ModelOptions", "PhaseDiagram"}
_NOT_CALLED |= {"PromptDetail", "Steering"}
"""Like results, these come from the library, so their constructors are left out."""


class Reference:
    """The text of each file in `pages`, and in `gaps` whatever the docstrings fail to describe."""

    def __init__(self) -> None:
        self._package: Any = griffe.load("attnfield", search_paths=[FOLDER.parents[1]])
        self.gaps: list[str] = []
        self.links: dict[str, str] = {}
        """From a name to its page and heading."""
        pages, index = {}, []
        for title, names in PAGES.items():
            file, before = f"{title.lower().replace(' ', '-')}.md", len(self.links)
            entries = [*self._entry(name, file) for name in names.split()]
            has_examples = any(text.startswith("```pycon") for text in entries)
            pages[file] = [f"# {title}", *[_SETUP] * has_examples, *entries]
            index.append(f"- [{title}]({file}): {', '.join(list(self.links)[before:])}")
        pages["README.md"] = [
            "# Reference",
            "Every public name, from its docstring. [API and commands](../api.md) is the overview.",
            "\n".join(index),
            "## Setup for the examples",
            *list(self._blocks(self._package))[1:],
        ]
        self.pages = {
            file: "\n\n".join([_NOTICE, *map(self._linked, blocks)]) + "\n"
            for file, blocks in pages.items()
        }

    def _entry(self, path: str, file: str) -> Iterator[str]:
        """A name with its members, and then the results that they return."""
        live, found = pkgutil.resolve_name(f"attnfield.{path}"), self._package[path]
        if (name := found.name) in self.links:
            return
        self.links[name] = f"{file}#{'class-' * found.is_class}{name.lower()}"
        yield f"## {'class ' * found.is_class}`{name}`"
        if isinstance(live, float):
            yield f"```text\nattnfield.{path} = {live}\n```"
        is_result = found.is_class and issubclass(live, Result)
        is_called = callable(live) and not is_result and name not in _NOT_CALLED
        yield from self._described(found, f"attnfield.{path}", live if is_called else None)
        members = list(_members(found, live)) if found.is_class else []
        if attributes := [m for m in members if m.is_attribute]:
            yield "Attributes:"
            yield _bullets({m.name: self._docstring(m) for m in attributes})
        for method in (m for m in members if m.is_function):
            yield f"### `{name}.{method.name}`"
            yield from self._described(method, f"{name}.{method.name}", getattr(live, method.name))
        for call in (found, *members):
            if _returned(call) in results():
                yield from self._entry(_returned(call).removeprefix("attnfield."), file)

    def _described(self, found: Any, path: str, call: Any) -> Iterator[str]:
        """Its signature, if it is called, and its docstring."""
        self._docstring(found)
        described, names = _arguments(found), []
        if call is not None:
            listed = inspect.signature(call).parameters.values()
            bare = [p.replace(annotation=p.empty) for p in listed if p.name != "self"]
            names = [p.name for p in bare]
            yield f"```text\n{_wrapped(path + str(inspect.Signature(bare)), '    ')}\n```"
        self.gaps += [f"{path} does not describe {n}" for n in names if n not in described]
        self.gaps += [f"{path} has no {n}" for n in described if n not in names]
        yield from self._blocks(found, {n: described[n] for n in names if n in described})

    def _blocks(self, found: Any, arguments: dict[str, str] | None = None) -> Iterator[str]:
        sections = _sections(found)
        yield from (section.value for section in sections if section.kind == "text")
        if arguments:
            yield _bullets(arguments)
        if (path := _returned(found)) in results() or path.rpartition(".")[2] in _NOT_CALLED:
            yield f"Returns: `{path.rpartition('.')[2]}`"
        for section in sections:
            if section.kind in ("returns", "yields", "raises"):
                for item in section.value:
                    error = f" `{item.annotation}`" * (section.kind == "raises")
                    yield f"{section.kind.capitalize()}{error}: {item.description}"
            elif section.kind == "examples":
                for kind, text in section.value:
                    yield text if kind == "text" else f"```pycon\n{text}\n```"
            elif section.kind not in ("text", "parameters"):
                self.gaps.append(f"{found.path} has a section that is not shown: {section.kind}")

    def _docstring(self, found: Any) -> str:
        if found.docstring is None:
            self.gaps.append(f"{found.path} has no docstring")
        return found.docstring.value if found.docstring else ""

    def _linked(self, block: str) -> str:
        """Link the names that cannot be taken for a parameter or a column, and wrap lists."""

        def link(name: re.Match[str]) -> str:
            is_plain = name[1].islower() and "_" not in name[1]
            to = None if is_plain else self.links.get(name[1])
            return f"[{name[0]}]({to})" if to else name[0]

        if block.startswith(("#", "```")):
            return block
        lines = re.sub(r"`(\w+)`", link, block).splitlines()
        return "\n".join(_wrapped(line, "  ") if line.startswith("- ") else line for line in lines)


def results(base: type = Result) -> set[str]:
    """The paths of the kinds of result that have been imported."""
    kinds = [kind for kind in base.__subclasses__() if kind.__module__.startswith("attnfield.")]
    own = {f"{kind.__module__}.{kind.__name__}" for kind in kinds if not inspect.isabstract(kind)}
    return own.union(*map(results, kinds))


def _members(found: Any, live: type) -> Iterator[Any]:
    """Those that users call. What a listed base class describes is not repeated."""
    own = {name: m for name, m in found.members.items() if not name.startswith("_")}
    for base in found.mro():
        if base.name == "Viewable":
            own |= {"to_html": base["to_html"]}
    for name, member in own.items():
        is_data = member.is_attribute and "property" not in member.labels
        is_override = any(hasattr(base, name) for base in (*live.__bases__, Model))
        if member.docstring or not (is_data or is_override):
            yield member


def _returned(found: Any) -> str:
    return getattr(getattr(found, "returns", None), "canonical_path", "")


def _sections(found: Any) -> list[Any]:
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    return found.docstring.parse("google", **options) if found.docstring else []


def _arguments(found: Any) -> dict[str, str]:
    """The `Args:` of a function, or of a class and its bases."""
    return {
        item.name.lstrip("*"): item.description
        for owner in [*(found.mro() if found.is_class else ()), found]
        for section in _sections(owner)
        if section.kind == "parameters"
        for item in section.value
    }


def _bullets(items: dict[str, str]) -> str:
    return "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in items.items())


def _wrapped(line: str, indent: str) -> str:
    whole = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(line, _WIDTH, subsequent_indent=indent, **whole)


if __name__ == "__main__":
    reference = Reference()
    FOLDER.mkdir(exist_ok=True)
    for file, text in reference.pages.items():
        (FOLDER / file).write_text(text, encoding="utf-8")
    raise SystemExit("\n".join(reference.gaps) or None)
