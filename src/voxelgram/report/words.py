"""The finding, the tables and the methods, for people to read."""

import pandas as pd

from voxelgram.errors import listing
from voxelgram.report.findings import Findings

SIGNIFICANT = 0.05
COLUMNS = (
    ("accuracy", "accuracy", "{:.1%}"),
    ("balanced_accuracy", "balanced", "{:.1%}"),
    ("auc", "AUC", "{:.2f}"),
    ("sensitivity", "sens.", "{:.0%}"),
    ("specificity", "spec.", "{:.0%}"),
    ("r", "r", "{:.3f}"),
    ("mse", "MSE", "{:.4g}"),
    ("mae", "MAE", "{:.4g}"),
    ("vectors", "vectors", "{:.0f}"),
)
TESTS = {
    "p_vs_baseline": "p base",
    "p_vs_phenotypes": "p pheno",
    "p_vs_site": "p site",
    "p_permutation": "p perm",
}


def p_value(p: float) -> str:
    return "" if pd.isna(p) else "<0.001" if p < 0.001 else f"{p:.3f}"


def formatted(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    table = rows[keys].copy()
    for name, title, style in COLUMNS:
        if name in rows and rows[name].notna().any():
            table[title] = rows[name].map(style.format).where(rows[name].notna(), "")
            if name in ("accuracy", "r") and f"{name}_low" in rows:
                ends = zip(rows[f"{name}_low"], rows[f"{name}_high"], strict=True)
                table["95% CI"] = [
                    "" if pd.isna(a) else f"{style.format(a)} to {style.format(b)}" for a, b in ends
                ]
    for name, title in TESTS.items():
        if name in rows and rows[name].notna().any():
            table[title] = rows[name].map(p_value)
    return table


def readable(study: Findings) -> dict[str, pd.DataFrame]:
    """The summary, by title."""
    tables = {}
    for (task, split), rows in study.summary.groupby(["task", "split"], sort=False):
        title = f"{task}, {'cross-validated' if split == 'cv' else split}, n = {rows['n'].iloc[0]}"
        tables[title] = formatted(rows, ["method", *["learner"] * (task == "regression"), "inputs"])
    return tables


def finding(study: Findings) -> list[str]:
    """A paragraph for each task, and one each on the site and on copied scans."""
    paragraphs = [_task_finding(study, task) for task in study.tasks]
    if site := study.record.get("checks", {}).get("site"):
        paragraphs.append(
            f"The scans predict the site with {site['accuracy']:.0%} accuracy, "
            f"against {site['baseline']:.0%} for always naming the largest."
        )
    if copies := study.record.get("checks", {}).get("copies"):
        paragraphs.append(
            f"Some scans of different subjects are nearly identical "
            f"({listing(map(' and '.join, copies), 3, '; ')}). If one was trained on and its copy "
            "tested, in a fold or in the holdout, these figures are too good."
        )
    return paragraphs


def _score(row: pd.Series) -> str:
    is_score = row["task"] == "regression"
    return f"an MSE of {row['mse']:.4g}" if is_score else f"{row['accuracy']:.1%} accuracy"


def _interval(row: pd.Series) -> str:
    if row["task"] == "regression":
        return f"r = {row['r']:.2f}, 95% CI {row['r_low']:.2f} to {row['r_high']:.2f}"
    return f"95% CI {row['accuracy_low']:.1%} to {row['accuracy_high']:.1%}"


def _rival(study: Findings, row: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The best row without the scans that `row` has to beat, and the test between them."""
    rows = study.summary[(study.summary["task"] == row["task"]) & (study.summary["split"] == "cv")]
    rivals = rows[rows["inputs"] == ("phenotypes" if row["inputs"] == "both" else "none")]
    rivals = rivals[rivals["method"] == rivals["method"].iloc[0]]
    rival = rivals.loc[rivals["mse"].idxmin()] if "mse" in rivals else rivals.iloc[0]
    tests = study.headline(study.comparisons, row["task"]).set_index(
        ["versus_method", "versus_learner"]
    )
    return rival, tests[tests.index == (rival["method"], rival["learner"])].iloc[0]


def _task_finding(study: Findings, task: str) -> str:
    row = study.headline(study.summary, task).iloc[0]
    rival, test = _rival(study, row)
    if rival["inputs"] == "none" and "chance" in study.details:
        rival = pd.Series({**rival, "accuracy": study.details["chance"][task]})
    wins = test["difference"] > 0 and test["p"] < SIGNIFICANT
    if row["inputs"] == "both":
        other = f"the {rival['method']}"
        used, against = f"the scans and {other}", f"{other} alone"
        added = f"to {other}" if wins else f"nothing to {other} that this study can detect"
        verdict = f"imaging adds {added}"
    else:
        used = "the scans" if row["inputs"] == "imaging" else f"the {row['method']}"
        against = "guessing the mean" if task == "regression" else "guessing the commonest class"
        verdict = f"prediction from {used} {'beats' if wins else 'does not clearly beat'} {against}"
    model = "the model" if row["inputs"] == "phenotypes" else f"the {row['method']} model"
    p = "p < 0.001" if test["p"] < 0.001 else f"p = {test['p']:.3f}"
    text = (
        f"{study.record['settings']['target']} ({task}): {verdict}. From {used}, {model} reaches "
        f"{_score(row)} ({_interval(row)}), against {_score(rival)} for {against} ({p})."
    )
    if len(holdout := study.headline(study.summary, task, "holdout")):
        text += f" On the holdout it reaches {_score(holdout.iloc[0])}."
    predicted = study.headline(study.predictions, task)["predicted"]
    if task != "regression" and predicted.nunique() == 1:
        text += (
            f" It predicts {predicted.iloc[0]} for everyone, as can happen with unequal classes, "
            "so judge the methods by their AUC."
        )
    return text


def methods(study: Findings) -> str:
    settings, signal = study.record["settings"], study.record.get("signal")
    cv = study.predictions[study.predictions["split"] == "cv"]
    sentences = [
        f"We predicted {settings['target']} for {cv['subject'].nunique()} subjects "
        f"({cv['scan'].nunique()} "
        f"{'scans' if signal else 'rows'}) with voxelgram {study.record['versions']['voxelgram']}."
    ]
    if signal:
        steps = [f"smoothed at {settings['smooth_fwhm']} mm FWHM"] * bool(settings["smooth_fwhm"])
        unit, count = next(iter(signal.items()))
        steps += [f"averaged over blocks of {settings['average']} voxels a side"] * (
            settings["average"] > 1
        )
        if "duration" in signal:
            steps += [
                f"cut to {signal['duration']:g} s",
                f"resampled linearly at {signal['sample_period']:g} s",
            ]
            steps += [f"normalised ({signal['normalize']})"] * (signal["normalize"] != "none")
        sentences.append(f"Scans were {', '.join([*steps, 'restricted'])} to {count:,} {unit}.")
    names = listing(
        study.summary.query("inputs == 'imaging' and method != 'auto'")["method"].unique(), 9
    )
    learner = (
        "bagged kernel regression (Wang et al. 2010)"
        if "regression" in study.tasks
        else "linear SVMs (Sidhu et al. 2012)"
    )
    sentences.append(f"The learners were {learner}{f', on the features {names}' if names else ''}.")
    if "auto" in set(study.summary["method"]):
        sentences.append("The auto model chose among the methods within each training fold.")
    for key, text in (
        ("phenotypes", "The phenotypes were {}."),
        ("site", "The column {} gave the site."),
        ("confounds", "{} were regressed out of the imaging features."),
    ):
        if value := settings[key]:
            sentences.append(text.format(value if isinstance(value, str) else listing(value, 99)))
    sentences += ["Sites were harmonised with ComBat."] * settings["combat"]
    repeats = f", repeated {settings['repeats']} times" * (settings["repeats"] > 1)
    sentences.append(
        f"We cross-validated over {cv['fold'].nunique()} folds{repeats} (seed {settings['seed']}), "
        "keeping each subject in one fold. Everything but the mask and time grid was fitted, and "
        "any tuning done, on the training folds alone. Intervals and two-sided paired tests allow "
        "for overlapping training sets (Nadeau and Bengio 2003), and are not corrected for the "
        "number of rows."
    )
    if settings["permutations"]:
        sentences.append(
            f"Permutation tests used {settings['permutations']} shuffles within sites and groups."
        )
    return " ".join(sentences)
