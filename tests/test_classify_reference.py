"""Every method against a plain in-memory scikit-learn pipeline, fold by fold."""

import numpy as np
import pandas as pd
import plain
import pytest
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA, KernelPCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import voxelgram as vg
from voxelgram.study.folds import deal

METHODS = ["pca-t", "pca-st", "kpca-st", "fft", "fft+pca-t", "fft+pca-st", "fft+kpca-st"]
MASK = np.linalg.norm(np.indices((8, 9, 7)).T / [7, 8, 6] - 0.5, axis=-1).T < 0.45
STUDY = {"target": "diagnosis", "control": "control", "phenotypes": "age,sex,iq", "quiet": True}


@pytest.fixture(scope="module")
def scans(simulated):
    return plain.load_folder(simulated)


@pytest.fixture(scope="module")
def table(simulated):
    return pd.read_csv(simulated / "participants.tsv", sep="\t")


def imaging_features(method, series, train, sigma, components=0.99, st=None, published=False):
    if method.startswith("fft"):
        series = plain.spectrum(series)
    flat = series.reshape(len(series), -1)
    if method.endswith("pca-t"):
        pca = PCA(components, svd_solver="covariance_eigh").fit(np.concatenate(series[train]))
        return pca.transform(np.concatenate(series)).reshape(len(series), -1)
    if method.endswith("kpca-st"):
        sigma = sigma(flat[train]) if callable(sigma) else sigma
        kpca = KernelPCA(st, kernel="rbf", gamma=0.5 / sigma**2, eigen_solver="dense")
        scores = kpca.fit(flat[train]).transform(flat)
        return scores * np.sqrt(kpca.eigenvalues_) if published else scores
    if method.endswith("pca-st"):
        return PCA(st, svd_solver="full").fit(flat[train]).transform(flat)
    return flat


def phenotype_features(table, train):
    scale = make_pipeline(SimpleImputer(), StandardScaler()).fit(table[["age", "iq"]].iloc[train])
    return np.hstack([scale.transform(table[["age", "iq"]]), pd.get_dummies(table["sex"])])


def unit(features, train):
    return features / np.sqrt(features[train].var(axis=0).sum())


def predict(features, labels, train, C):
    features = features - features[train].mean(axis=0)  # libsvm caches its kernel in float32
    kernel = features @ features[train].T
    return (
        SVC(kernel="precomputed", C=C, tol=1e-6).fit(kernel[train], labels[train]).predict(kernel)
    )


def labels_of(task, table):
    labels = table["diagnosis"].to_numpy(object)
    return labels if task == "multi-class" else np.where(labels == "control", labels, "not control")


def compare(study, table, imaging, mix, C):
    """Returns how many rows were compared."""
    rows = study.predictions.query("learner == 'svm'").groupby(["method", "fold"])
    for (method, _), found in rows:
        test = table["participant_id"].isin(found["subject"]).to_numpy()
        train = np.flatnonzero(~test)
        own = None if method == "phenotypes" else imaging(method, train)
        for (task, inputs), row in found.groupby(["task", "inputs"]):
            features = mix(own, phenotype_features(table, train), train, inputs)
            expected = predict(features, labels_of(task, table), train, C)[test]
            assert list(row["predicted"]) == list(expected), (method, task, inputs)
    return len(study.summary.query("learner == 'svm'"))


def scaled_mix(imaging, phenotypes, train, inputs, weight=0.3):
    if inputs != "both":
        return unit(imaging if inputs == "imaging" else phenotypes, train)
    return np.hstack(
        [weight**0.5 * unit(imaging, train), (1 - weight) ** 0.5 * unit(phenotypes, train)]
    )


@pytest.mark.parametrize(
    ("components", "st"), [(0.99, None), pytest.param(6, 9, marks=pytest.mark.slow)]
)
def test_all_seven_methods_at_fixed_settings(cohort, scans, table, components, st):
    fixed = {"C": 20, "sigma": 60, "imaging_weight": 0.3, "folds": 3, "duration": 185, "mask": MASK}
    study = vg.classify(
        cohort, components=components, st_components=st, methods=METHODS, **fixed, **STUDY
    )
    series = plain.prepare(scans, MASK)

    def imaging(method, train):
        return imaging_features(method, series, train, 60, components, st)

    assert compare(study, table, imaging, scaled_mix, C=20) == 2 * 15
    assert study.predictions.query("inputs == 'imaging'")["predicted"].nunique() == 4


def test_the_preset_is_the_papers_pipeline(cohort, scans, table):
    everything = np.ones((2, 3, 2), bool)
    study = vg.classify(cohort, preset="sidhu2012", folds=3, mask=everything, **STUDY)
    series = plain.prepare(scans, everything, 185, 0.5, k=3)

    def imaging(method, train):
        return imaging_features(method, series, train, 150, published=True)

    def appended(imaging, phenotypes, train, inputs):
        parts = {"imaging": [imaging], "phenotypes": [phenotypes], "both": [imaging, phenotypes]}
        return np.hstack(parts[inputs])

    assert compare(study, table, imaging, appended, C=1) == 2 * 15


def test_the_nested_search_chooses_what_a_plain_loop_chooses(cohort, scans, table):
    study = vg.classify(cohort, methods="fft+kpca-st", folds=3, duration=185, mask=MASK, **STUDY)
    series, labels = plain.prepare(scans, MASK), labels_of("multi-class", table)
    row = "task == 'multi-class' and inputs == 'both' and fold == '1'"
    found, chosen = study.predictions.query(row), study.tuning.query(row).iloc[0]
    test = table["participant_id"].isin(found["subject"]).to_numpy()
    outer = np.flatnonzero(~test)
    inner = deal(outer, np.unique(labels, return_inverse=True)[1][outer], 3, seed=0)

    def predictions(train, width):
        own = imaging_features("fft+kpca-st", series, train, lambda x: width * np.median(pdist(x)))
        for weight in (0.5, 0.1, 0.9):
            features = scaled_mix(own, phenotype_features(table, train), train, "both", weight)
            for C in (0.1, 1, 10, 100):
                yield (width, weight, C), predict(features, labels, train, C)

    correct = {}
    for width in (1, 2, 0.5):
        for part in range(3):
            for setting, predicted in predictions(outer[inner != part], width):
                hits = (predicted == labels)[outer[inner == part]].sum()
                correct[setting] = correct.get(setting, 0) + hits
    best = max(correct, key=correct.get)
    assert len(set(correct.values())) > 2
    assert (chosen["width"], chosen["weight"], chosen["C"]) == best
    assert list(found["predicted"]) == list(dict(predictions(outer, best[0]))[best][test])
