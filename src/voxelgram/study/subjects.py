"""New subjects, as a saved model's predictors ask to see them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from voxelgram.cluster import Cluster
from voxelgram.cohort.manifest import Manifest
from voxelgram.cohort.origin import Origin
from voxelgram.cohort.scan import StoredScan
from voxelgram.errors import VoxelgramError, listing
from voxelgram.reduce.graphs import constant, tree_sum
from voxelgram.reduce.linear import Space, apply_weights, distances_to_training
from voxelgram.reduce.survey import survey
from voxelgram.reduce.sweep import sweep
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.study.inputs import Column, encode
from voxelgram.study.regions import sums_of_saved_regions


@dataclass(frozen=True)
class Signal:
    """The training cohort's signal settings, and where its scans are."""

    space: Resampling
    mask: np.ndarray
    time: TimeGrid | None
    normalize: str
    tissues: list[str]
    store: str
    digests: list[str]


@dataclass(frozen=True)
class Subjects:
    signal: Signal | None
    columns: dict[str, list[Column]]
    rows: pd.DataFrame
    origin: Origin | None
    training_store: str | Path | None
    cluster: Cluster

    def __len__(self) -> int:
        return len(self.rows)

    def table(self, role: str) -> np.ndarray:
        return encode(self.columns[role], self.rows).values

    def responses(self, space: Space, weights: np.ndarray) -> np.ndarray:
        return self._swept(apply_weights, [], space, weights)

    def distances(self, space: Space) -> np.ndarray:
        training = self._training_scans()
        return np.maximum(self._swept(distances_to_training, training, space, len(training)), 0)

    def regional_sums(self, positions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        pipeline, scans = self._pipeline()
        return sums_of_saved_regions(pipeline, scans, positions, labels, self.cluster)

    def _swept(
        self, function: Callable[..., np.ndarray], before: list[StoredScan], *arguments: object
    ) -> np.ndarray:
        (pipeline, own), cluster = self._pipeline(), self.cluster
        scans = [*before, *own]
        pipeline = replace(pipeline, common_trs=common_trs(scans))
        found = survey(
            pipeline, scans, np.zeros(len(scans), int), [], cluster.resources, cluster.cache
        )
        steps = sweep(
            function,
            pipeline,
            scans,
            found.statistics,
            cluster.resources,
            *map(constant, arguments),
        )
        (total,) = cluster.persist([tree_sum(steps)], found.steps + steps, "Predicting")
        return cluster.client.compute(total).result()

    def _pipeline(self) -> tuple[Pipeline, tuple[StoredScan, ...]]:
        signal, origin = self.signal, self.origin
        assert signal
        kind = listing(signal.tissues) or "series"
        if not origin:
            raise VoxelgramError(f"This model needs scans ({kind}), and a table alone has none.")
        tissues = origin.tissues or []
        if not set(signal.tissues) <= set(tissues) or bool(tissues) != bool(signal.tissues):
            found = listing(tissues) or "series"
            raise VoxelgramError(f"This model needs {kind}; these scans are {found}.")
        origin.grid.require_training(signal.space.source, "This store", signal.store)
        if signal.time:
            trs, lengths = self.rows["tr"].tolist(), self.rows["n_volumes"].tolist()
            mend = "The model was trained on that duration, so leave them out."
            signal.time.require_long_enough(self.rows["subject"].tolist(), trs, lengths, mend)
        chosen = tuple(tissues.index(name) for name in signal.tissues)
        return Pipeline(
            signal.space, signal.mask, signal.time, signal.normalize, tissues=chosen
        ), origin.scans

    def _training_scans(self) -> list[StoredScan]:
        signal = self.signal
        assert signal
        store = self.training_store or signal.store
        need = f"This kernel model needs the {len(signal.digests)} scans that it was trained on"
        try:
            manifest = Manifest.load(store)
        except VoxelgramError as error:
            raise VoxelgramError(
                f"{need}, but {error} Say where they are with --training-store."
            ) from None
        held = {entry.scan.digest: entry.scan for entry in manifest.entries.values() if entry.scan}
        if lost := sum(digest not in held for digest in signal.digests):
            raise VoxelgramError(f"{need}, but {lost} of them are changed or absent in {store}.")
        if self.origin and self.origin.tissues != manifest.tissues:
            maps = listing(manifest.tissues or ["series"])
            raise VoxelgramError(f"{need}, and new scans with all their maps: {maps}.")
        return [held[digest] for digest in signal.digests]
