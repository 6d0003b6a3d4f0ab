"""The saved model: everything needed to predict a new subject, as arrays and JSON."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import numpy as np
import pandas as pd

from voxelgram.cluster import Cluster, ClusterOptions, connect
from voxelgram.cohort.dataset import CohortSource, open_cohort, phenotype_table, stored_scans
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.manifest import Manifest
from voxelgram.cohort.origin import Origin
from voxelgram.cohort.scan import StoredScan
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn import confounds, ensemble
from voxelgram.learn.embedding import Embedding
from voxelgram.learn.phenotypes import Scaler
from voxelgram.learn.regions import Selection
from voxelgram.reduce.graphs import constant, tree_sum
from voxelgram.reduce.linear import Space, apply_weights, distances_to_training
from voxelgram.reduce.survey import survey
from voxelgram.reduce.sweep import sweep
from voxelgram.signal.pipeline import Pipeline, common_trs
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.study import archive, predictors
from voxelgram.study.inputs import Column, encode
from voxelgram.study.regions import sums_of_saved_regions
from voxelgram.study.tables import Row
from voxelgram.study.tsv import write_tsv

Predictor: TypeAlias = predictors.Classifier | predictors.Regressor

FORMAT_VERSION = 1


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
class Model:
    """A study's model, fitted on its whole training cohort."""

    predictors: dict[str, Predictor]  # by task
    columns: dict[str, list[Column]]
    signal: Signal | None

    @classmethod
    def of(
        cls,
        fitted: dict[str, Predictor],
        columns: dict[str, list[Column]],
        pipeline: Pipeline | None,
        origin: Origin | None,
        n_training: int,
    ) -> "Model":
        if not (pipeline and origin):
            return cls(fitted, columns, None)
        tissues = [(origin.tissues or [])[i] for i in pipeline.tissues]
        training = origin.scans[0].store, [scan.digest for scan in origin.scans[:n_training]]
        settings = pipeline.space, pipeline.mask, pipeline.time, pipeline.normalize
        return cls(fitted, columns, Signal(*settings, tissues, *training))

    def predict(
        self,
        cohort: CohortSource,
        *,
        task: str | None = None,
        training_store: str | Path | None = None,
        id_column: str | None = None,
        **where_to_run: Unpack[ClusterOptions],
    ) -> pd.DataFrame:
        """A row for each scan: `subject`, `scan`, `predicted`, and a `probability` or an `sd`.

        The probability is that of the predicted class. `task` is by default the study's first.
        A kernel model reads its training scans: `training_store` says where they have moved to.
        """
        if task not in (None, *self.predictors):
            raise VoxelgramError(
                f"This model has the tasks {listing(self.predictors)}, not {task}."
            )
        cohort = open_cohort(cohort, id_column=id_column)
        table = phenotype_table(cohort)
        with connect(**where_to_run) as cluster:
            subjects = _Subjects(self, table, stored_scans(cohort), training_store, cluster)
            found = self.predictors[task or next(iter(self.predictors))].predict(subjects)
        return pd.DataFrame({"subject": table["participant"], "scan": table["subject"], **found})

    def save(self, folder: Path) -> None:
        archive.save(folder, self, CLASSES, FORMAT_VERSION)


def load_model(results: str | Path) -> Model:
    """Open the model in a study's folder, or a `model` folder itself."""
    folder = Path(results).expanduser()
    if (folder / "study.json").exists() and not (folder / "model").exists():
        raise VoxelgramError(
            f"{folder} has no model. A study needs `out` and no --combat to fit one."
        )
    return archive.load(
        folder / "model" if (folder / "model").is_dir() else folder, CLASSES, FORMAT_VERSION
    )


def predict(
    results: str | Path, cohort: CohortSource, *, out: str | Path | None = None, **options: Any
) -> pd.DataFrame:
    """`load_model(results).predict(cohort)`, also written to any TSV file `out`."""
    path = None if out is None else Path(out).expanduser()
    if path and path.exists():
        if path.is_dir():
            raise VoxelgramError(f"--out takes a file, such as {path / 'predicted.tsv'}.")
        with path.open("rb") as file:
            if not file.readline().startswith(b"subject\tscan\tpredicted\t"):
                raise VoxelgramError(
                    f"{path} holds something other than predictions. Choose another --out."
                )
    found = load_model(results).predict(cohort, **options)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_tsv(found, path)
    return found


@dataclass(frozen=True)
class _Subjects:
    model: Model
    rows: pd.DataFrame
    origin: Origin | None
    training_store: str | Path | None
    cluster: Cluster

    def __len__(self) -> int:
        return len(self.rows)

    def table(self, role: str) -> np.ndarray:
        return encode(self.model.columns[role], self.rows).values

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
        signal, origin = self.model.signal, self.origin
        assert signal
        kind = listing(signal.tissues) or "series"
        if not origin:
            raise VoxelgramError(f"This model needs scans ({kind}), and a table alone has none.")
        tissues = origin.tissues or []
        fits = set(signal.tissues) <= set(tissues) and bool(tissues) == bool(signal.tissues)
        if not (fits and origin.grid.matches(signal.space.source)):
            raise VoxelgramError(
                f"This model needs {kind} on the grid of {signal.space.source}; these scans are "
                f"{listing(tissues) or 'series'} on {origin.grid}. Resample them to that grid."
            )
        if signal.time:
            trs, lengths = self.rows["tr"].tolist(), self.rows["n_volumes"].tolist()
            mend = "The model was trained on that duration, so leave them out."
            signal.time.require_long_enough(self.rows["subject"].tolist(), trs, lengths, mend)
        chosen = tuple(tissues.index(name) for name in signal.tissues)
        return Pipeline(
            signal.space, signal.mask, signal.time, signal.normalize, tissues=chosen
        ), origin.scans

    def _training_scans(self) -> list[StoredScan]:
        signal = self.model.signal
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


# The names in model.json. With the classes' fields, they are the format.
CLASSES: dict[str, type] = {
    "model": Model,
    "signal": Signal,
    "grid": Grid,
    "resampling": Resampling,
    "time_grid": TimeGrid,
    "column": Column,
    "scaler": Scaler,
    "row": Row,
    "space": Space,
    "feature_cleaner": confounds.FeatureCleaner,
    "distance_cleaner": confounds.DistanceCleaner,
    "classifier": predictors.Classifier,
    "linear_term": predictors.LinearTerm,
    "kernel_term": predictors.KernelTerm,
    "table_term": predictors.TableTerm,
    "regressor": predictors.Regressor,
    "bag_features": predictors.BagFeatures,
    "selection": Selection,
    "embedding": Embedding,
    "ensemble": ensemble.Ensemble,
    "expansion": ensemble.Expansion,
    "settings": ensemble.Settings,
    "inputs": ensemble.Inputs,
}
