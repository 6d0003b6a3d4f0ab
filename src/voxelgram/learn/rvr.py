"""Relevance vector regression as a scikit-learn estimator."""

import warnings
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from voxelgram.errors import VoxelgramError
from voxelgram.learn.distances import squared_distances
from voxelgram.learn.sparse_bayes import Floats, fit_sparse_bayes


class RVR(RegressorMixin, BaseEstimator):
    """Relevance vector regression (Tipping 2001): sparse, with a predictive standard deviation.

    Parameters
    ----------
    kernel : {"rbf", "linear", "precomputed"}
        With "precomputed", `fit` takes the square kernel of the training samples, and `predict`
        the kernel between new samples (rows) and all training samples (columns).
    gamma : "scale" or float
        The RBF kernel is ``exp(-gamma * |a - b|^2)``. "scale" is ``1 / (n_features * X.var())``.
    penalty : float
        The weight of a small-sample term that stops a narrow kernel from keeping every sample and
        reporting no noise. 0 maximises the plain marginal likelihood, as Tipping does.
    tol : float
        Fitting stops when no step would raise the penalised log marginal likelihood by this much.
    max_iter : int
        The most steps to take. Each adds, re-estimates or deletes one relevance vector.

    Attributes
    ----------
    relevance_ : ndarray of shape (n_relevance,)
        Indices of the training samples kept. Empty if only the intercept is left.
    relevance_vectors_ : ndarray of shape (n_relevance, n_features)
        Those rows of the training input.
    dual_coef_ : ndarray of shape (n_relevance,)
        The weight of each relevance vector's kernel function.
    intercept_ : float
    noise_variance_ : float
        At the marginal likelihood's optimum. It runs low when many samples are kept, which the
        predictive standard deviation corrects for; see `SparseFit.inflation`.
    gamma_ : float
        The value that `gamma` stood for. Only the RBF kernel has it.
    posterior_ : SparseFit
        The whole fit, with the weights' covariance and the leave-one-out residuals.
    n_iter_ : int
        The steps taken, counting the last search that found none worth taking.

    Examples
    --------
    >>> x = np.linspace(-3, 3, 50)[:, None]
    >>> mean, std = RVR(gamma=0.5).fit(x, np.sin(x[:, 0])).predict([[1.0]], return_std=True)
    >>> mean.round(1)  # sin(1) = 0.84
    array([0.8])
    """

    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        "kernel": [StrOptions({"rbf", "linear", "precomputed"})],
        "gamma": [StrOptions({"scale"}), Interval(Real, 0, None, closed="neither")],
        "penalty": [Interval(Real, 0, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="neither")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
    }

    def __init__(
        self,
        kernel: str = "rbf",
        *,
        gamma: str | float = "scale",
        penalty: float = 0.1,
        tol: float = 1e-3,
        max_iter: int = 100_000,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.penalty = penalty
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Choose the relevance vectors, their weights and the noise variance."""
        self._validate_params()
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        if self.kernel == "precomputed" and x.shape[0] != x.shape[1]:
            raise VoxelgramError(f"Expected a square precomputed kernel, got shape {x.shape}.")
        if self.kernel == "rbf":
            scale = 1 / (x.shape[1] * x.var() or 1.0)
            self.gamma_ = float(scale if self.gamma == "scale" else self.gamma)

        basis = x if self.kernel == "precomputed" else self._kernel(x, x)
        fit = fit_sparse_bayes(
            basis, y, penalty=self.penalty, tol=self.tol, max_steps=self.max_iter
        )
        if not fit.converged:
            message = f"RVR did not converge in {self.max_iter} steps. Raise max_iter or tol."
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        self.posterior_ = fit
        self.relevance_ = fit.active
        self.relevance_vectors_ = x[fit.active]
        self.dual_coef_ = fit.weights
        self.intercept_ = fit.intercept
        self.noise_variance_ = fit.noise_variance
        self.n_iter_ = fit.n_steps + fit.converged
        return self

    def predict(self, X: ArrayLike, return_std: bool = False) -> Floats | tuple[Floats, Floats]:
        """The predictive mean and, if asked, the standard deviation, which includes the noise."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        if self.kernel == "precomputed" or not self.relevance_.size:
            basis = x[:, self.relevance_]
        else:
            basis = self._kernel(x, self.relevance_vectors_)
        mean = self.posterior_.predict(basis)
        return (mean, np.sqrt(self.posterior_.variance(basis))) if return_std else mean

    def _kernel(self, a: Floats, b: Floats) -> Floats:
        if self.kernel == "linear":
            return a @ b.T
        return np.exp(-self.gamma_ * squared_distances(a, b))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags
