"""Permutations that keep what a target shares with sites, groups and folds."""

import numpy as np
import pandas as pd

from voxelgram.errors import VoxelgramError
from voxelgram.study.folds import Folds


def shuffles(
    target: np.ndarray,
    folds: Folds,
    people: np.ndarray,
    sites: np.ndarray,
    stratified: bool,
    count: int,
    seed: int,
) -> np.ndarray:
    """(count, rows): the row whose target each row takes. The holdout keeps its own.

    The largest units that have one target each (groups, else subjects, else scans) trade targets,
    within the next larger units and within sites. Stratified folds keep their own targets too:
    otherwise only the true labels would enjoy balanced folds, and p would be too small.
    """
    n = folds.n_training
    orders = np.tile(np.arange(len(target)), (count, 1))
    levels = [np.zeros(n), folds.units[:n], people[:n], np.arange(n)]
    own = pd.Series(target[:n])
    level = next(i for i in (1, 2, 3) if (own.groupby(levels[i]).nunique() == 1).all())
    unit_of_row, _ = pd.factorize(levels[level])
    firsts = np.unique(unit_of_row, return_index=True)[1]
    keys = pd.DataFrame(
        {"in": levels[level - 1], "site": sites[:n], "fold": folds.of_row[:n] * stratified}
    )
    blocks = keys.iloc[firsts].groupby(list(keys), sort=False).ngroup().to_numpy()
    if count and (own[firsts].groupby(blocks).nunique() == 1).all():
        raise VoxelgramError(
            "No permutation is possible: the target never varies within a site and fold."
        )
    rng, places = np.random.default_rng(seed), np.argsort(blocks, kind="stable")
    for order in orders:
        donors = np.empty(len(firsts), int)
        donors[places] = np.lexsort((rng.random(len(firsts)), blocks))
        order[:n] = firsts[donors][unit_of_row]
    return orders
