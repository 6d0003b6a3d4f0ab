import re
from html.parser import HTMLParser

import nibabel as nib
import numpy as np
import pandas as pd
import plain
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

import voxelgram as vg
from voxelgram.simulate.fmri import RHYTHM_HZ, RestingCohort

HOSTILE = "<script>$\\frac{$</script>"


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.links, self.text = [], [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_offline_and_users_labels_stay_text(cohort, tmp_path):
    labels = cohort["diagnosis"].where(cohort["diagnosis"] != "combined", HOSTILE)
    sites = np.where(np.arange(48) % 2, "=cmd|x", "_<b>")
    cohort = cohort.assign({"<i>dx": labels, "place": ("subject", sites)})
    options = {"control": "control", "site": "place", "phenotypes": "age", "where": "age > 8"}
    study = vg.classify(
        cohort, target="<i>dx", out=tmp_path / "out", folds=3, quiet=True, **options
    )
    page = Tags((tmp_path / "out/report.html").read_text())
    assert not {"script", "i"} & {*page.names, *Tags(study._repr_html_()).names}
    assert len(page.links) >= 7
    assert all(link.startswith("data:image/png") for link in page.links)
    for part in [
        HOSTILE,
        "_<b>",
        "not a diagnostic device",
        "does not pass --where",
        "resampled linearly at 0.5 s",
    ]:
        assert part in page.text
    assert re.search(r"device\.\s+<i>dx \(two-class\): imaging adds", page.text)
    assert set(pd.read_csv(tmp_path / "out/sites.tsv", sep="\t")["site"]) == {"'=cmd|x", "_<b>"}


def test_the_maps_find_the_planted_regions_and_rhythm(tmp_path):
    shape = (12, 12, 10)
    store = vg.simulate_fmri(tmp_path / "s.zarr", subjects=120, shape=shape, effect=2, quiet=True)
    options = {"target": "diagnosis", "control": "control", "folds": 3, "quiet": True}
    study = vg.classify(store, out=tmp_path / "out", **options)
    planted = RestingCohort(1, shape, 0, 0, 0).planted
    found = {
        path.name.removesuffix(".nii.gz"): nib.load(path).get_fdata()
        for path in (tmp_path / "out/maps").iterdir()
    }
    assert {"weights_pca-t", "pattern_fft", "sensitivity_fft+kpca-st"} <= set(found)
    for name, values in found.items():
        assert roc_auc_score(planted[values > 0], values[values > 0]) > 0.8, name
    profile = study.details["profiles"]["weights_fft"]
    assert (profile[1:].argmax() + 1) / 185 == pytest.approx(RHYTHM_HZ, abs=0.005)


@pytest.mark.parametrize("labels", [("control", "ill"), ("healthy", "AD")])
def test_weights_and_patterns_of_maps_match_scikit_learn(tmp_path, labels):
    y = np.arange(24) % 2
    x = np.random.default_rng(0).normal(y[:, None] * np.linspace(-1, 1, 54), 1)
    for i, j in np.ndindex(24, 2):
        plain.save(tmp_path / f"scans/{i:02d}_t{j}.nii", x[i].reshape(3, 3, 3, 2)[..., j])
    table = pd.DataFrame({"id": [f"{i:02d}" for i in range(24)], "y": np.array(labels)[y]})
    cohort = vg.ingest(
        tmp_path / "scans/{subject}_{tissue}.nii", table=table, out=tmp_path / "s", quiet=True
    )
    maps = vg.classify(cohort, target="y", C=2, folds=3, out=tmp_path / "out", quiet=True).maps
    svc = SVC(kernel="linear", C=2 / x.var(axis=0).sum(), tol=1e-6).fit(x, y)
    pattern = np.cov(x.T, bias=True) @ svc.coef_[0]
    for name, expected in (("weights", svc.coef_[0]), ("pattern", pattern)):
        found = np.stack([maps[f"{name}_pca-st_t{j}"].get_fdata() for j in range(2)], axis=-1)
        np.testing.assert_allclose(found.ravel(), expected, atol=1e-3 * np.abs(expected).max())


def test_a_regression_report_has_wangs_figures(heads, tmp_path):
    vg.regress(heads, target="score", folds=3, max_bags=2, out=tmp_path / "out", quiet=True)
    text = Tags((tmp_path / "out/report.html").read_text()).text
    for part in ["beats guessing the mean", "perfect prediction", "kernel width", "share of bags"]:
        assert part in text
