"""The figures of the manual: which plots stand side by side, and under which titles."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from attnfield.figures.circuits import plot_curves, plot_exact_effects
from attnfield.figures.deviation import plot_deviation_split, plot_head_map, plot_reliance
from attnfield.figures.interventions import plot_function_vectors, plot_substitution
from attnfield.figures.kernel import plot_kernel, plot_lag_profile
from attnfield.figures.output import panels, save_figure
from attnfield.figures.particles import plot_phase_diagram, plot_trajectories
from attnfield.figures.rollout import plot_error_budget, plot_geometry, plot_ladder, plot_rollout
from attnfield.figures.simulation import plot_agreement, plot_curve
from attnfield.figures.tables import write_csv
from attnfield.figures.training import plot_training

type Tables = dict[str, pd.DataFrame]


class Panel(NamedTuple):
    title: str
    table: pd.DataFrame
    plot: Callable[..., Any]


type Sheet = list[list[Panel]]


def theory(tables: Tables) -> Sheet:
    def curve(x: str, xlabel: str, ylabel: str, log: bool = True) -> Callable[..., Any]:
        return partial(plot_curve, x=x, xlabel=xlabel, ylabel=ylabel, log=log)

    return [
        [
            Panel(
                "Entries of the exact kernel",
                tables["kernel"],
                partial(plot_agreement, label="attention"),
            ),
            Panel(
                "Convergence",
                tables["convergence"],
                curve("windows", "Windows", "RMS error of the kernel"),
            ),
        ],
        [
            Panel(
                "Fluctuation law, to first order in 1 / keys",
                tables["fluctuation"],
                curve("keys", "Keys", "Variance of the output"),
            ),
            Panel(
                "Planted induction",
                tables["induction"],
                curve("gain", "Gain on the matching key", "Routing deviation", log=False),
            ),
        ],
    ]


def particles(tables: Tables) -> Sheet:
    paths = Panel("Tokens on the sphere", tables["trajectories"], plot_trajectories)
    return [[paths, Panel("Clustering", tables["phase"], plot_phase_diagram)]]


def rollout(scores: Tables) -> Sheet:
    """`scores` has a table for each model."""
    return [
        [
            Panel(model, table, partial(plot_rollout, metric=metric))
            for model, table in scores.items()
        ]
        for metric in ("cosine", "relative_error")
    ]


def ladder(model: str, scores: pd.DataFrame) -> Sheet:
    """`scores` is a rollout's table with every rung."""
    rungs = scores[~scores.predictor.isin(["uniform", "cooccurrence", "permuted"])]
    by_layer = Panel("By layer", rungs, partial(plot_rollout, metric="relative_error"))
    return [[Panel(f"From centroids to real contexts: {model}", rungs, plot_ladder), by_layer]]


def geometry(tables: Tables) -> Sheet:
    title = f"Frequent words after block {tables['geometry'].layer[0]}"
    budget = Panel("Error of the centroid rollout", tables["budget"], plot_error_budget)
    return [[Panel(title, tables["geometry"], plot_geometry), budget]]


def kernel(tables: Tables) -> Sheet:
    def as_matrix(table: pd.DataFrame, ax: Any) -> Any:
        size = round(len(table) ** 0.5)
        labels = table.key[:size].tolist()
        return plot_kernel(
            pd.DataFrame(table.mass.to_numpy().reshape(size, size), labels, labels), ax
        )

    matrix = Panel(f"Kernel of head {tables['kernel']['head'][0]}", tables["kernel"], as_matrix)
    return [[matrix, Panel("Lag profiles", tables["lags"], plot_lag_profile)]]


def deviation(tables: Tables) -> Sheet:
    """The plot of tasks has the first; the table has them all."""
    dials = tables["reliance"]
    induction, tasks = dials[dials.probe == "induction"], dials[dials.probe != "induction"]

    def first_task(table: pd.DataFrame, ax: Any) -> Any:
        return plot_reliance(table[table.probe.isin(table.probe.unique()[:2])], ax)

    return [
        [
            Panel("Heads on the induction probe", tables["heads"], plot_head_map),
            Panel("Routing and values", tables["heads"], plot_deviation_split),
        ],
        [
            Panel("Repeating more", induction, plot_reliance),
            Panel("Adding shots", tasks, first_task),
        ],
    ]


def interventions(tables: Tables) -> Sheet:
    losses = Panel("Every head substituted", tables["losses"], plot_substitution)
    return [[losses, Panel("Function vectors", tables["vectors"], plot_function_vectors)]]


def circuit(tables: Tables) -> Sheet:
    heads, by_effect = tables["heads"], partial(plot_head_map, value="effect")
    return [
        [
            Panel("Effects on the indirect object's logit", heads, by_effect),
            Panel("The top heads, really replaced", heads, plot_exact_effects),
            Panel("Needed, and enough? On other prompts", tables["curves"], plot_curves),
        ]
    ]


def training(tables: Tables) -> Sheet:
    table = tables["training"]
    return [[Panel("A two-layer transformer", table, partial(plot_training, onset=table.onset[0]))]]


def save_sheet(sheet: Sheet, stem: Path) -> None:
    """Write `stem`.pdf and .png, and the numbers of all its panels as `stem`.csv."""
    figure, axes = panels(len(sheet), len(sheet[0]))
    flat = [*row for row in sheet]
    for ax, panel in zip(axes.flat, flat, strict=True):
        panel.plot(panel.table, ax).set_title(panel.title, parse_math=False, fontsize=10)
    save_figure(figure, stem)
    distinct = {id(panel.table): panel for panel in reversed(flat)}.values()
    tables = {panel.title: panel.table.astype(object) for panel in reversed(distinct)}
    joined = pd.concat(tables, names=["panel", None]).reset_index(0)
    write_csv(joined.reset_index(drop=True), Path(f"{stem}.csv"))
