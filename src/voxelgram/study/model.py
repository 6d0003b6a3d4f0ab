"""The saved model: everything needed to predict a new subject, as arrays and JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, Unpack

import pandas as pd

from voxelgram.cluster import ClusterOptions, connect
from voxelgram.cohort.dataset import CohortSource, open_cohort, phenotype_table, stored_scans
from voxelgram.cohort.grid import Grid
from voxelgram.cohort.origin import Origin
from voxelgram.errors import VoxelgramError, listing
from voxelgram.learn import confounds, ensemble
from voxelgram.learn.embedding import Embedding
from voxelgram.learn.phenotypes import Scaler
from voxelgram.learn.regions import Selection
from voxelgram.reduce.linear import Space
from voxelgram.signal.pipeline import Pipeline
from voxelgram.signal.space import Resampling
from voxelgram.signal.timing import TimeGrid
from voxelgram.study import archive, predictors
from voxelgram.study.inputs import Column
from voxelgram.study.subjects import Signal, Subjects
from voxelgram.study.tables import Row
from voxelgram.tsv import write_tsv

Predictor: TypeAlias = predictors.Classifier | predictors.Regressor

FORMAT_VERSION = 1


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
            subjects = Subjects(
                self.signal, self.columns, table, stored_scans(cohort), training_store, cluster
            )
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
    if path and path.suffix.lower() in (".csv", ".xlsx", ".xls"):
        raise VoxelgramError(f"Predictions are tab-separated: name it {path.with_suffix('.tsv')}.")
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
