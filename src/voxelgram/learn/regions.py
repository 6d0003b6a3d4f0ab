"""From regional sums to ranked, scaled features; and the whole method as a transformer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from voxelgram.errors import VoxelgramError
from voxelgram.learn.rfe import eliminate
from voxelgram.learn.voxelwise import correlations, regional_sums
from voxelgram.learn.watershed import MAX_REGIONS, find_regions


@dataclass(frozen=True)
class Selection:
    """The regions that a bag keeps, best first, and how their sums become features."""

    columns: np.ndarray
    root: bool
    mean: np.ndarray
    scale: np.ndarray

    def transform(self, sums: np.ndarray) -> np.ndarray:
        """(subjects, kept) features from any subjects' sums over all the bag's regions."""
        kept = np.asarray(sums[:, self.columns], float)
        return ((np.cbrt(kept) if self.root else kept) - self.mean) * self.scale


def select_regions(sums: np.ndarray, y: np.ndarray, *, rfe: bool = False) -> Selection:
    """Rank and scale regions, given the (members, regions) sums and targets of one bag alone.

    At most n - 1 are kept, and none that is empty or whose correlation rests on one subject.
    """
    sums, y = np.asarray(sums, float), np.asarray(y, float)
    if sums.ndim != 2 or y.shape != sums.shape[:1] or not len(y):
        raise VoxelgramError(f"Expected a row of sums a target, got {sums.shape} and {y.shape}.")
    if not (np.isfinite(sums).all() and np.isfinite(y).all()):
        raise VoxelgramError("The regional sums or the targets hold NaN or infinity.")
    # Amounts of tissue or lesion are skewed, and a cube root makes a volume a length. Signed maps,
    # as opposed to the slight undershoot of interpolation, are left as they are.
    root = bool(sums.min(initial=0) >= -0.01 * sums.max(initial=0))
    values = np.cbrt(sums) if root else sums
    score = loo_correlation(values, y)
    columns = np.argsort(-score, kind="stable")[: min(len(y) - 1, np.count_nonzero(score))]
    kept = values[:, columns]
    # A feature's spread is r² times the root of its own: many small chance regions must not
    # outweigh a few large true ones in the kernel's distance.
    scale = score[columns] ** 2 / np.sqrt(kept.std(axis=0))
    selection = Selection(columns, root, kept.mean(axis=0), scale)
    if rfe:
        best = eliminate(selection.transform(sums), y)
        return replace(
            selection, columns=columns[best], mean=selection.mean[best], scale=scale[best]
        )
    return selection


def loo_correlation(features: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each column's weakest |r| with `y` with one row left out; 0 if that can flip or void it."""
    n = len(y)
    if n < 3:
        return np.zeros(features.shape[1])
    x, t = features - features[0], (y - y[0])[:, None]  # a constant becomes exactly 0
    x, t = x - x.mean(axis=0), t - t.mean()

    def without_each(products: np.ndarray) -> np.ndarray:
        return products.sum(axis=0) - products * n / (n - 1)

    xx, tt, xt = without_each(x * x), without_each(t * t), without_each(x * t)
    varies = (xx > 1e-10 * xx.max(axis=0)) & (tt > 1e-10 * tt.max())
    r = np.divide(xt, np.sqrt(np.abs(xx * tt)), out=np.zeros_like(xt), where=varies)
    return np.maximum(r.min(axis=0), -r.max(axis=0)).clip(0, 1)


class RegionalFeatures(TransformerMixin, BaseEstimator):
    """Sums over the watershed regions of the correlation map (Wang et al. 2010), best first.

    Parameters
    ----------
    shape : (x, y, z) or (x, y, z, tissues), the shape of a scan before it was flattened into a row
        in C order. Smooth the scans first. By default the columns lie on a line.
    max_regions : for each tissue.
    rfe : whether to thin the regions by recursive feature elimination.

    Attributes
    ----------
    correlation_ : the map, in `shape`.
    labels_ : the regions, in `shape`. Label j is output column j - 1, and 0 is none.
    """

    def __init__(
        self,
        shape: tuple[int, ...] | None = None,
        *,
        max_regions: int = MAX_REGIONS,
        rfe: bool = False,
    ) -> None:
        self.shape = shape
        self.max_regions = max_regions
        self.rfe = rfe

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Find, rank and scale the regions."""
        x, target = validate_data(
            self, X, y, dtype=[np.float64, np.float32], y_numeric=True, ensure_min_samples=2
        )
        shape = (x.shape[1], 1, 1) if self.shape is None else tuple(self.shape)
        if len(shape) not in (3, 4) or np.prod(shape) != x.shape[1]:
            raise VoxelgramError(f"Expected a 3D or 4D shape of {x.shape[1]} voxels, got {shape}.")
        self.correlation_ = correlations(x, target, np.ones((1, len(x)), bool)).reshape(shape)
        maps = self.correlation_.reshape(*shape[:3], -1)
        labels = np.zeros(maps.shape, np.int32)
        for tissue in range(maps.shape[3]):
            found = find_regions(maps[..., tissue], max_regions=self.max_regions)
            labels[..., tissue] = np.where(found, found + labels.max(), 0)
        selection = select_regions(regional_sums(x, labels.reshape(1, -1))[0], target, rfe=self.rfe)

        ranks, names = np.arange(len(selection.columns)), np.zeros(labels.max() + 1, np.int32)
        names[selection.columns + 1] = ranks + 1
        self.labels_ = names[labels].reshape(shape)
        self.selection_ = replace(selection, columns=ranks)
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The (subjects, regions) features."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return self.selection_.transform(regional_sums(x, self.labels_.reshape(1, -1))[0])

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """`region1`, `region2` and so on, as in `labels_`."""
        check_is_fitted(self)
        return np.array([f"region{j + 1}" for j in self.selection_.columns], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
