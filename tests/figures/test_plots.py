import csv
import io
from functools import partial
from itertools import combinations

import figure_data as data
import matplotlib
import numpy as np
import pandas as pd
import pytest
import tiny
from matplotlib import pyplot
from matplotlib.collections import LineCollection
from matplotlib.colors import to_hex
from matplotlib.text import Text

import attnfield as af
from attnfield.figures import (
    checks,
    deviation,
    interventions,
    kernel,
    labels,
    particles,
    rollout,
    simulation,
    training,
)
from attnfield.figures.output import panels, save_figure
from attnfield.figures.tables import write_csv
from attnfield.theory.core.errors import AttnfieldError

# A missing glyph and a collapsed layout are only warnings in matplotlib.
pytestmark = pytest.mark.filterwarnings("error")

LOG_CURVE = partial(simulation.plot_curve, x="length", xlabel="Length", ylabel="Variance", log=True)
# Each plot, its data, and a column of results.
PLOTS = {
    "cosine": (rollout.plot_rollout, data.rollout, "cosine"),
    "error": (
        partial(rollout.plot_rollout, metric="relative_error"),
        data.rollout,
        "relative_error",
    ),
    "geometry": (rollout.plot_geometry, data.geometry, "x"),
    "budget": (rollout.plot_error_budget, data.error_budget, "size"),
    "kernel": (kernel.plot_kernel, data.kernel, " of"),
    "lags": (kernel.plot_lag_profile, data.lag_profile, "attention"),
    "map": (deviation.plot_head_map, data.heads, "score"),
    "split": (deviation.plot_deviation_split, data.heads, "score"),
    "reliance": (deviation.plot_reliance, data.reliance, "score"),
    "substitution": (interventions.plot_substitution, data.substitution, "loss"),
    "sweep": (interventions.plot_head_sweep, data.head_sweep, "loss_increase"),
    "vectors": (interventions.plot_function_vectors, data.function_vectors, "accuracy"),
    "training": (training.plot_training, data.training, "corpus_loss"),
    "agreement": (simulation.plot_agreement, data.curve, "measured"),
    "curve": (LOG_CURVE, data.curve, "measured"),
    "trajectories": (particles.plot_trajectories, data.trajectories, "x"),
    "phases": (particles.plot_phase_diagram, data.phase_diagram, "boundary"),
}


def drawn(plot, frame, **options):
    figure, axes = panels(1, 1)
    assert plot(frame, axes[0, 0], **options) is axes[0, 0]
    figure.savefig(io.BytesIO(), format="raw")
    return axes[0, 0]


def lines_of(ax):
    return {line.get_label(): line for line in ax.lines}


def texts_of(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("name", PLOTS)
def test_diverged_values_leave_the_axes_readable_and_nothing_else_changes(name):
    plot, make, column = PLOTS[name]
    frame = make().reset_index(drop=True)
    for affected in frame.columns.intersection([column, f"{column}_low", f"{column}_high"]):
        frame.loc[frame.index[-3:], affected] = [np.nan, np.inf, 1e30]
    original, settings, figures = frame.copy(), matplotlib.rcParams.copy(), pyplot.get_fignums()
    ax = drawn(plot, frame)
    assert ax.get_xlabel() and ax.get_ylabel()
    assert np.abs(ax.get_ylim()).max() < 100
    assert np.abs(ax.get_xlim()).max() < (1e6 if name in ("training", "curve") else 500)
    assert matplotlib.rcParams.copy() == settings
    assert pyplot.get_fignums() == figures
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize("name", PLOTS)
def test_one_row_is_drawn_and_none_is_refused(name):
    plot, make, _ = PLOTS[name]
    assert drawn(plot, make()[:1]).has_data()
    with pytest.raises(AttnfieldError, match="empty table"):
        plot(make()[:0])


def test_bad_arguments_are_named():
    with pytest.raises(AttnfieldError, match="columns predictor"):
        rollout.plot_rollout(data.rollout().drop(columns="predictor"))
    with pytest.raises(AttnfieldError, match="'loss'"):
        rollout.plot_rollout(data.rollout(), metric="loss")
    with pytest.raises(AttnfieldError, match="one row for each head"):
        deviation.plot_head_map(data.head_sweep(), value="loss_increase")


def test_a_plot_without_axes_is_one_that_pyplot_shows():
    ax = rollout.plot_rollout(data.rollout(layers=1))
    assert ax.figure.number in pyplot.get_fignums()
    assert [tick for tick in ax.get_xticks() if 0.5 < tick < 1.5] == [1]
    pyplot.close(ax.figure)


def test_a_predictor_keeps_its_colour_and_shows_its_values_and_interval():
    frame = data.rollout(layers=80)
    rows = frame[frame["predictor"] == "centroid"]
    alone, together = (drawn(rollout.plot_rollout, shown) for shown in (rows[::-1], frame))
    line = lines_of(alone)["centroid"]
    assert line.get_color() == lines_of(together)["centroid"].get_color()
    assert len({line.get_color() for line in together.lines}) == 6
    np.testing.assert_array_equal(line.get_xydata(), rows[["layer", "cosine"]])
    band = alone.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (rows["cosine_low"].min(), rows["cosine_high"].max())


def test_a_diverging_control_is_named_in_the_legend():
    frame = data.rollout()
    frame.loc[frame["predictor"] == "uniform", "relative_error"] = np.inf
    ax = drawn(rollout.plot_rollout, frame, metric="relative_error")
    assert "uniform (diverges)" in texts_of(ax.get_legend().get_texts())


def test_geometry_joins_predictions_to_their_tokens_and_keeps_labels_apart():
    frame = data.geometry().replace({" of": " and"})
    ax = drawn(rollout.plot_geometry, frame)
    joins = np.array(ax.findobj(LineCollection)[0].get_segments())
    np.testing.assert_array_equal(joins[:, 0], frame[frame["source"] == "ensemble"][["x", "y"]])
    np.testing.assert_array_equal(joins[:, 1], frame[frame["source"] == "measured"][["x", "y"]])
    boxes = [Text.get_window_extent(label) for label in ax.texts]
    assert len(boxes) == len(data.WORDS)
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))


def test_any_token_is_a_label_without_a_cjk_font(monkeypatch):
    monkeypatch.setattr(labels, "_installed_families", lambda: ("DejaVu Sans",))
    ax = drawn(kernel.plot_kernel, data.kernel())
    shown = dict(zip(data.WORDS, texts_of(ax.get_yticklabels()), strict=True))
    assert [shown[token] for token in ("$x$", "\n", " the", "中文", "")] == [
        r"\$x\$",
        r"\n",
        "␣the",
        r"\u4e2d\u6587",
        "∅",
    ]
    np.testing.assert_array_equal(ax.images[0].get_array(), data.kernel())


def test_a_series_whose_name_starts_with_an_underscore_stays_in_the_legend():
    ax = drawn(deviation.plot_reliance, data.reliance().replace({"induction": "_probe"}))
    assert texts_of(ax.get_legend().get_texts())[0].endswith("_probe")


def test_head_map_is_neutral_at_one():
    frame = data.heads(layers=80, count=4)
    (image,) = drawn(deviation.plot_head_map, frame[::-1]).images
    assert image.norm(1.0) == pytest.approx(0.5)
    np.testing.assert_array_equal(image.get_array().ravel(), frame["score"])


def test_deviation_bars_are_ranked_and_divided_by_share():
    frame = pd.DataFrame(
        {"layer": [0, 5, 7], "head": [0, 1, 10], "score": [1, 4, 8], "routing": [0.5, 1.1, 0.25]}
    )
    ax = drawn(deviation.plot_deviation_split, frame, top=2)
    assert texts_of(ax.get_yticklabels()) == ["7.10", "5.1"]
    assert [[bar.get_width() for bar in term] for term in ax.containers] == [[2, 4], [6, 0]]


def test_one_head_does_not_take_a_whole_axis():
    frame = pd.DataFrame({"layer": 0, "head": range(3), "score": [400, 4, 4], "routing": 0.5})
    ax = drawn(deviation.plot_deviation_split, frame)
    routing, values = ([bar.get_window_extent().width for bar in term] for term in ax.containers)
    assert ax.get_xscale() == "log" and routing == pytest.approx(values)
    assert routing[1] / routing[0] == pytest.approx(np.log(4) / np.log(400))

    (image,) = drawn(
        deviation.plot_head_map, frame.assign(effect=[-16, 1, 0.1]), value="effect"
    ).images
    assert image.norm(np.array([-16, 0, 1])).tolist() == [0, 0.5, 0.625]

    lags = data.lag_profile()
    assert drawn(kernel.plot_lag_profile, lags).get_yscale() == "linear"
    lags["attention"] = np.where(lags["head"] == "2.2", 0.01, 1) * lags["attention"]
    assert drawn(kernel.plot_lag_profile, lags).get_yscale() == "log"


def test_the_start_tokens_column_is_numbers_outside_the_colour_scale(field):
    frame = field.kernel(0, 1, top=5)
    ax = drawn(kernel.plot_kernel, frame)
    assert ax.images[0].norm.vmax == frame.iloc[:, 1:].max(axis=None) < 1
    assert texts_of(ax.texts) == [f"{mass:.2f}" for mass in frame.iloc[:, 0]]
    assert texts_of(ax.get_xticklabels()) == texts_of(ax.get_yticklabels())


def test_the_lag_curve_says_how_much_goes_to_the_start_token():
    windows = tiny.windows(count=40)
    field = af.fit(tiny.model(), windows, rounds=1)
    profile = field.lag_profile(1, 0)
    # All attention is at some lag or on the start, and lag n fits in `length - n` places.
    length = len(profile)
    elsewhere = (profile.attention * (length - profile.lag)).sum() / length
    assert profile.attrs["start"] == pytest.approx(1 - elsewhere, abs=1e-5)
    ax = drawn(kernel.plot_lag_profile, profile)
    assert "start token left out" in ax.get_ylabel()
    assert ax.lines[-1].get_ydata()[0] == profile.attrs["start"] < ax.get_ylim()[1]


def test_a_mode_has_one_colour_in_every_plot():
    ax = drawn(interventions.plot_substitution, data.substitution())
    bar = ax.patches[texts_of(ax.get_yticklabels()).index("context mean field")]
    assert bar.get_width() == 5.19
    for plot, make, _ in (PLOTS["sweep"], PLOTS["training"]):
        line = lines_of(drawn(plot, make()))["context mean field"]
        assert to_hex(line.get_color()) == to_hex(bar.get_facecolor())


def test_function_vectors_are_grouped_by_task_and_timed():
    ax = drawn(interventions.plot_function_vectors, data.function_vectors())
    assert texts_of(ax.get_xticklabels()) == ["capitalize", "present-past"]
    heights = {bars.get_label(): list(bars.datavalues) for bars in ax.containers}
    assert heights["deviation"] == [0.95, 0.55]
    assert set(texts_of(ax.texts)) == {"1.3 s", "212 s"}


def test_training_keeps_step_zero_and_marks_the_onset():
    frame = data.training()
    ax = drawn(training.plot_training, frame, onset=1000)
    assert ax.get_xscale() == "symlog" and ax.get_xlim()[0] <= 0
    assert lines_of(ax)["onset of induction (step 1000)"].get_xdata()[0] == 1000
    evenly = frame.assign(step=50 * np.arange(len(frame)))
    assert drawn(training.plot_training, evenly).get_xscale() == "linear"


def test_trajectories_are_seen_from_above_their_end():
    frame = pd.DataFrame([[1, 0, 0], [0, -1, 0]], columns=["x", "y", "z"]).assign(
        particle=0, time=[0, 1]
    )
    ax = drawn(particles.plot_trajectories, frame)
    (step,) = ax.findobj(LineCollection)[1].get_segments()
    np.testing.assert_allclose(np.linalg.norm(step, axis=1), [1, 0], atol=1e-12)


def test_saved_figures_embed_truetype_and_restore_the_settings(tmp_path):
    settings = matplotlib.rcParams.copy()
    save_figure(
        drawn(simulation.plot_agreement, data.curve()).figure, tmp_path / "new" / "head-4.11"
    )
    pdf = (tmp_path / "new" / "head-4.11.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf
    assert (tmp_path / "new" / "head-4.11.png").read_bytes().startswith(b"\x89PNG")
    assert matplotlib.rcParams.copy() == settings


def test_csv_keeps_tokens_as_text_and_numbers_as_numbers(tmp_path):
    tokens = ["=1+1", "+", "-", "@x", " =2", "\r", "'s", " the", "中"]
    guarded = ["'" + token for token in tokens[:7]] + tokens[7:]
    frame = pd.DataFrame(-0.5, index=pd.Index(tokens, name="query"), columns=tokens)
    write_csv(frame.assign(token=tokens), tmp_path / "kernel.csv")
    write_csv(data.substitution()[["mode"]][1:2], tmp_path / "plain.csv")
    with (tmp_path / "kernel.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["query", *guarded, "token"]
    assert rows == [[token, *["-0.5"] * len(tokens), token] for token in guarded]
    assert (tmp_path / "plain.csv").read_text().split() == ["mode", "corpus"]


def test_the_names_of_a_users_checks_and_measures_stay_text():
    name = r"costs $\foo$"
    numbers = {"predicted": 1.0, "measured": 1.0, "standard_error": 0.1, "tolerance": 1.0}
    frame = pd.DataFrame([{"check": name, "quantity": name, "passed": True, **numbers}])
    figure, axes = panels(1, 2)
    checks.plot_checks(frame, axes[0, 0])
    simulation.plot_agreement(frame, axes[0, 1], label=name)
    figure.savefig(io.BytesIO())
    assert sum(text.get_text() == r"costs \$\foo\$" for text in figure.findobj(Text)) >= 3
