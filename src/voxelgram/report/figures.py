"""The report's figures. Each function gives those it has data for, with their captions."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.metrics import roc_curve

from voxelgram.report.findings import Findings

Figures = Iterator[tuple[Figure, str]]

WIDTH = 9.0  # inches
COLOURS = {"imaging": "#0072b2", "both": "#d55e00", "phenotypes": "#7b3294", "none": "#333333"}


def panels(count: int, height: float = 3.2, width: float = WIDTH) -> tuple[Figure, list[Axes]]:
    figure = Figure((width, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def label_of(row: pd.Series) -> str:
    plain = row["task"] != "regression" or row["learner"] in ("auto", "mean")
    return row["method"] if plain else f"{row['method']} {row['learner'].upper()}"


def legend(axes: Axes, **options: Any) -> None:
    """Names every line itself, since matplotlib would skip a user's label that starts with `_`."""
    lines = [line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")]
    axes.legend(
        lines, [f" {line.get_label()}" for line in lines], fontsize=8, frameon=False, **options
    )


def against_baselines(study: Findings) -> Figures:
    for split, own in study.summary.groupby("split", sort=False):
        metric = "mse" if "regression" in study.tasks else "accuracy"
        count = own[own["task"] == study.tasks[0]].apply(label_of, axis=1).nunique()
        figure, all_axes = panels(len(study.tasks), 1.3 + 0.3 * count)
        for axes, (task, rows) in zip(all_axes, own.groupby("task", sort=False), strict=True):
            rows = rows.assign(label=rows.apply(label_of, axis=1))
            place = {label: i for i, label in enumerate(rows["label"].unique())}
            for inputs, some in rows.groupby("inputs", sort=False):
                y = some["label"].map(place) + {"imaging": -0.14, "both": 0.14}.get(inputs, 0) * (
                    "both" in set(rows["inputs"])
                )
                axes.hlines(
                    y, some[f"{metric}_low"], some[f"{metric}_high"], COLOURS[inputs], lw=1.2
                )
                axes.plot(
                    some[metric],
                    y,
                    "o",
                    color=COLOURS[inputs],
                    ms=5,
                    label="baseline" if inputs == "none" else inputs,
                )
                if inputs in ("none", "phenotypes"):
                    level = some[metric].iloc[0]
                    if (inputs, split, metric) == ("none", "cv", "accuracy"):
                        level = study.details["chance"][task]
                    axes.axvline(level, color=COLOURS[inputs], lw=0.8, ls="--")
            axes.set_yticks(list(place.values()), list(place))
            axes.invert_yaxis()
            axes.set(title=task, xlabel="Mean squared error" if metric == "mse" else "Accuracy")
            if metric == "accuracy":
                axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
        legend(all_axes[-1], loc="upper left", bbox_to_anchor=(1, 1))
        where = "Cross-validated" if split == "cv" else "Holdout"
        yield (
            figure,
            f"{where} results with 95% intervals. Dashed lines mark what can be had without the "
            "scans.",
        )


def errors(study: Findings) -> Figures:
    method = study.details["headline"]["method"]
    if "regression" in study.tasks:
        figure, (axes,) = panels(1, 4, 4.4)
        rows = study.headline(study.predictions, "regression")
        axes.plot(
            rows["observed"], rows["predicted"], "o", ms=3, alpha=0.5, color=COLOURS["imaging"]
        )
        axes.axline((rows["observed"].mean(),) * 2, slope=1, color="0.3", lw=0.8, ls="--")
        axes.set(xlabel=f"Observed {study.record['settings']['target']}", ylabel="Predicted")
        yield (
            figure,
            f"Cross-validated predictions of {method}. The dashed line is perfect prediction.",
        )
        return
    has_roc = "two-class" in study.tasks
    figure, all_axes = panels(len(study.tasks) + has_roc)
    for axes, task in zip(all_axes, study.tasks, strict=False):
        rows = study.headline(study.predictions, task).query("repeat == 0")
        classes = sorted({*rows["observed"], *rows["predicted"]})
        counts = (
            pd.crosstab(rows["observed"], rows["predicted"])
            .reindex(index=classes, columns=classes, fill_value=0)
            .to_numpy()
        )
        shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        for (i, j), count in np.ndenumerate(counts):
            axes.text(
                j, i, str(count), ha="center", va="center", color="w" if shares[i, j] > 0.6 else "k"
            )
        axes.set_xticks(range(len(classes)), classes, rotation=30, ha="right")
        axes.set_yticks(range(len(classes)), classes)
        axes.set(title=task, xlabel="Predicted", ylabel="Observed")
    if has_roc:
        _roc(study, all_axes[-1])
    roc = ", and ROC curves of its decisions from all folds together" * has_roc
    yield figure, f"Cross-validated confusion matrices of {method}{roc}."


def _roc(study: Findings, axes: Axes) -> None:
    rows = study.predictions.query("task == 'two-class' and split == 'cv' and repeat == 0")
    shown = rows["method"].isin([study.details["headline"]["method"], "phenotypes"])
    for inputs, own in rows[shown].groupby("inputs", sort=False):
        false, true, _ = roc_curve(own["observed"] == study.details["positive"], own["decision"])
        axes.plot(false, true, color=COLOURS[inputs], label=inputs)
    axes.plot([0, 1], [0, 1], color="0.5", lw=0.8, ls="--")
    axes.set(
        title=f"Positive: {study.details['positive']}",
        xlabel="1 - specificity",
        ylabel="Sensitivity",
        aspect=1,
    )
    legend(axes, loc="lower right")


def widths_and_vectors(study: Findings) -> Figures:
    tried = {row: own for row, own in study.details.get("widths", {}).items() if row[2] != "both"}
    if not tried:
        return
    figure, (left, right) = panels(2, 3.6)
    methods = list(dict.fromkeys(row[0] for row in tried))
    for (method, learner, _), folds in tried.items():
        # Folds refine different widths, so each is measured from its own error at a shared one.
        by_fold = pd.DataFrame(
            [{round(w, 3): e for w, e in own.items()} for own in folds]
        ).T.sort_index()
        start = by_fold.dropna().iloc[len(by_fold.dropna()) // 2]
        mean = (by_fold - start).mean(axis=1) + start.mean()
        style: dict = {"color": f"C{methods.index(method)}", "ls": "-" if learner == "rvr" else ":"}
        left.plot(mean.index, mean, marker=".", label=f"{method} {learner.upper()}", **style)
    left.set_xscale("log", base=2)
    left.xaxis.set_major_formatter("{x:g}")
    left.set(xlabel="Kernel width, in RMS distances", ylabel="MSE of the left-out subjects")
    legend(left, loc="upper left", bbox_to_anchor=(1, 1))
    rows = study.summary.query(
        "split == 'cv' and method not in ('baseline', 'auto') and inputs != 'both'"
    )
    colours = [COLOURS["imaging"] if learner == "rvr" else "0.6" for learner in rows["learner"]]
    if len(rows):
        right.barh(rows.apply(label_of, axis=1), rows["vectors"], color=colours)
    right.invert_yaxis()
    right.set(xlabel="Relevance or support vectors in a bag")
    yield (
        figure,
        "Error against kernel width, averaged over the folds that tried it, and the size of each "
        "model.",
    )


def components(study: Findings) -> Figures:
    for domain, found in study.details.get("components", {}).items():
        figure, (left, right) = panels(2, 2.7)
        variances = study.details["variances"][domain]
        shown = min(len(variances), max(20, 2 * found.shape[1]))
        left.plot(np.arange(1, shown + 1), (np.cumsum(variances) / variances.sum())[:shown], ".-")
        left.axvline(found.shape[1], color="0.3", lw=0.8, ls="--")
        left.yaxis.set_major_formatter(PercentFormatter(1))
        left.locator_params(axis="x", integer=True)
        left.set(xlabel="Components", ylabel="Variance explained")
        x, name = _points(study, len(found), domain == "spectra")
        for i, component in enumerate(found.T[:4]):
            right.plot(x, component, lw=1, label=f"component {i + 1}")
        right.axhline(0, color="0.7", lw=0.5)
        right.set(xlabel=name, ylabel="Loading")
        legend(right, loc="upper left", bbox_to_anchor=(1, 1))
        yield (
            figure,
            f"PCA-t of the {domain}, which keeps {found.shape[1]} of {len(found)} components "
            "(dashed line).",
        )


def _points(study: Findings, count: int, is_spectrum: bool) -> tuple[np.ndarray, str]:
    signal = study.record["signal"]
    if is_spectrum:
        return np.arange(count) / (
            signal["time_points"] * signal["sample_period"]
        ), "Frequency (Hz)"
    return np.arange(count) * signal["sample_period"], "Time (s)"


def frequency_profiles(study: Findings) -> Figures:
    if profiles := {k: v for k, v in study.details.get("profiles", {}).items() if v[1:].any()}:
        figure, (axes,) = panels(1, 2.8)
        for name, values in profiles.items():
            x, title = _points(study, len(values), True)
            axes.plot(x[1:], values[1:] / values[1:].max(), lw=1, label=name.replace("_", ": "))
        axes.set(xlabel=title, ylabel="Size, relative to the largest")
        legend(axes)
        yield (
            figure,
            "Where in the spectrum the FFT models look: the root mean square over voxels, above "
            "DC.",
        )


def subjects(study: Findings) -> Figures:
    if (scores := study.details.get("scores")) is None or scores.shape[1] < 2:
        return
    rows = study.predictions[
        (study.predictions["task"] == study.tasks[-1]) & (study.predictions["method"] == "baseline")
    ]
    colourings = {
        study.record["settings"]["target"]: rows.query("repeat == 0")["observed"].to_numpy()
    }
    if site := study.record["settings"]["site"]:
        colourings[site] = study.details["sites"]
    figure, all_axes = panels(len(colourings), 3.4, 4.8 * len(colourings))
    for i, (axes, (title, values)) in enumerate(zip(all_axes, colourings.items(), strict=True)):
        values = values[: len(scores)]
        if i == 0 and "regression" in study.tasks:
            figure.colorbar(
                axes.scatter(scores[:, 0], scores[:, 1], c=values.astype(float), s=10), ax=axes
            )
        else:
            for j, value in enumerate(sorted(set(values))):
                axes.plot(
                    *scores[values == value].T, "os^D"[j // 10 % 4], ms=3.5, alpha=0.7, label=value
                )
            if len(set(values)) <= 20:
                legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
        axes.set(title=title, xlabel="kPCA 1", ylabel="kPCA 2")
    yield (
        figure,
        "The scans in the first two kernel principal components. This picture uses no labels, "
        "and no model uses it.",
    )
