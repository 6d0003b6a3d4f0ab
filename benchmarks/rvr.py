"""RVR beside fastrvm and sklearn-rvm: accuracy, interval coverage and speed.

Every learner gets the same precomputed RBF kernels and one thread. Times are process CPU time.
A width is gamma times the mean squared distance between training samples.
The defaults of the solver were chosen on other problems than these.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import fastrvm
import numpy as np
from scipy.spatial.distance import cdist
from sklearn.datasets import load_diabetes, make_friedman2, make_friedman3
from sklearn_rvm import EMRVR
from threadpoolctl import threadpool_limits

from voxelgram.learn.rvr import RVR
from voxelgram.learn.sparse_bayes import Floats, fit_sparse_bayes

Data = tuple[Floats, Floats]
Problem = Callable[[int, int], Data]
Learner = Callable[[Floats, Floats, Floats], Floats]

WIDTHS = 2.0 ** np.arange(-4, 4)
N_TEST = 1000


def friedman2(n: int, seed: int) -> Data:
    return make_friedman2(n, noise=125, random_state=seed)


def friedman3(n: int, seed: int) -> Data:
    return make_friedman3(n, noise=0.1, random_state=seed)


def ripple(n: int, seed: int) -> Data:
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 2))
    return x, np.sin(2 * x[:, 0]) * np.cos(x[:, 1]) + rng.normal(0, 0.2, n)


def volumes(n: int, seed: int) -> Data:
    """Sixty regional volumes that share a head size, and a score that falls with their loss."""
    rng = np.random.default_rng(seed)
    loss, head = rng.uniform(0, 1, (2, n, 1))
    x = head - loss * rng.exponential(0.5, 60) + rng.normal(0, 0.5, (n, 60))
    return x, 30 - 12 * loss[:, 0] ** 2 + rng.normal(0, 1.5, n)


def peak(n: int, seed: int) -> Data:
    """Little noise, so that many relevance vectors earn their place."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 4))
    return x, 1 / (1 + np.sum((x - 0.3) ** 2, axis=1)) + rng.normal(0, 0.01, n)


def diabetes(n: int, seed: int) -> Data:
    """Real data, so at most its 442 rows."""
    x, y = load_diabetes(return_X_y=True)
    rows = np.random.default_rng(seed).permutation(len(y))[:n]
    return x[rows], y[rows]


SIMULATED = [friedman2, friedman3, ripple, volumes, peak]


def draw(problem: Problem, n: int, seed: int) -> Data:
    """Scaled squared distances to the first n samples, which train, and standardised targets."""
    x, y = problem(n + N_TEST, seed)
    x = x / x[:n].std(axis=0)
    distances = cdist(x, x[:n], "sqeuclidean")
    return distances / distances[:n].mean(), (y - y[:n].mean()) / y[:n].std()


def ours(kernel: Floats, y: Floats, new: Floats, **options: Any) -> Floats:
    fit = fit_sparse_bayes(kernel, y, **options)
    return fit.predict(new[:, fit.active])


def theirs(kernel: Floats, y: Floats, new: Floats) -> Floats:
    model = fastrvm.RVR(kernel="precomputed", fit_intercept=True).fit(kernel, y)
    # Its own `predict` raises on a precomputed kernel.
    return new[:, model.relevance_] @ np.ravel(model.dual_coef_) + model.intercept_


plain: Learner = partial(ours, penalty=0.0)


def timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*args), time.process_time() - start


def search(learner: Learner, distances: Floats, y: Floats, bags: int = 12) -> float:
    """The width with the least error on the subjects left out of each bag."""
    rows, errors = np.arange(len(y)), np.zeros(len(WIDTHS))
    for i, width in enumerate(WIDTHS):
        kernel = np.exp(-width * distances)
        for out in np.array_split(rows, bags):
            kept = np.delete(rows, out)
            columns = kernel[:, kept]
            errors[i] += np.sum((learner(columns[kept], y[kept], columns[out]) - y[out]) ** 2)
    return WIDTHS[errors.argmin()]


def holdout_error(learner: Learner, distances: Floats, y: Floats, width: float) -> float:
    kernel, n = np.exp(-width * distances), distances.shape[1]
    return float(np.mean((learner(kernel[:n], y[:n], kernel[n:]) - y[n:]) ** 2))


def coverage(distances: Floats, y: Floats, width: float) -> float:
    kernel, n = np.exp(-width * distances), distances.shape[1]
    model = RVR("precomputed").fit(kernel[:n], y[:n])
    mean, std = model.predict(kernel[n:], return_std=True)
    return float(np.mean(np.abs(y[n:] - mean) < 1.96 * std))


def show(name: str, cells: Iterable[object]) -> None:
    texts = (f"{cell:14.3f}" if isinstance(cell, float) else f"{cell!s:>14}" for cell in cells)
    print(f"{name:<16}{''.join(texts)}", flush=True)


def single_fits() -> None:
    print("\nOne fit of the estimator at width 1, mean of 3 data sets")
    show("", ["ms", "x fastrvm", "x sklearn-rvm"])
    models = [
        RVR("precomputed"),
        fastrvm.RVR(kernel="precomputed", fit_intercept=True),
        EMRVR(kernel="precomputed", gamma=1.0),
    ]
    for n in (120, 500):
        for problem in SIMULATED:
            seconds = np.zeros(len(models))
            for seed in range(3):
                distances, y = draw(problem, n, seed)
                kernel = np.exp(-distances[:n])
                for i, model in enumerate(models):
                    repeats = 1 if isinstance(model, EMRVR) else 5
                    seconds[i] += np.median(
                        [timed(model.fit, kernel, y[:n])[1] for _ in range(repeats)]
                    )
            show(f"{problem.__name__} {n}", [1e3 * seconds[0] / 3, *seconds[1:] / seconds[0]])


def width_search(n: int = 120, seeds: int = 8) -> None:
    print(f"\nSearch of {len(WIDTHS)} widths x 12 bags on {n} samples, {seeds} data sets")
    print("Test MSE over fastrvm's, each at its chosen width. The last two columns have penalty=0")
    show("", ["ms", "x fastrvm", "MSE ratio", "coverage", "x fastrvm", "MSE ratio"])
    learners: list[Learner] = [ours, theirs, plain]
    for problem in [*SIMULATED, diabetes]:
        seconds, errors, covered = np.zeros(3), np.zeros(3), 0.0
        for seed in range(seeds):
            distances, y = draw(problem, n, seed)
            for i, learner in enumerate(learners):
                width, elapsed = timed(search, learner, distances[:n], y[:n])
                seconds[i] += elapsed
                errors[i] += holdout_error(learner, distances, y, width)
                if learner is ours:
                    covered += coverage(distances, y, width) / seeds
        speed, error = seconds[1] / seconds, errors / errors[1]
        cells = [1e3 * seconds[0] / seeds, speed[0], error[0], covered, speed[2], error[2]]
        show(problem.__name__, cells)


def fixed_widths(widths: tuple[float, ...] = (0.25, 1.0, 4.0)) -> None:
    print("\nAt fixed widths: test MSE over fastrvm's, then coverage of 95% intervals")
    show("", [f"{what} {width:g}" for what in ("MSE", "cover") for width in widths])
    for n, seeds in ((120, 20), (500, 3)):
        for problem in SIMULATED:
            data = [draw(problem, n, seed) for seed in range(seeds)]
            ratios = [
                sum(holdout_error(ours, *d, width) for d in data)
                / sum(holdout_error(theirs, *d, width) for d in data)
                for width in widths
            ]
            covered = [np.mean([coverage(*d, width) for d in data]) for width in widths]
            show(f"{problem.__name__} {n}", ratios + covered)


def first_call() -> None:
    script = (
        "import time; from voxelgram.learn.sparse_bayes import fit_sparse_bayes as fit;"
        "start = time.process_time(); fit([[0], [1], [3]], [0, 1, 2]);"
        "print(time.process_time() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache}
        for state in ("compiling", "from numba's cache"):
            seconds = float(subprocess.check_output([sys.executable, "-c", script], env=env))
            print(f"First call, {state}: {seconds:.2f} s")


def solver(_scratch: object) -> None:
    warnings.filterwarnings("ignore", module="sklearn_rvm")
    with threadpool_limits(1):
        first_call()
        ours(np.eye(3), np.arange(3.0), np.eye(3))
        single_fits()
        width_search()
        fixed_widths()
