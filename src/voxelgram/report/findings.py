"""What a study found, as plain tables and arrays."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import nibabel as nib
import pandas as pd

Map: TypeAlias = nib.Nifti1Image | pd.Series  # a series where the scans have no voxel grid


@dataclass(frozen=True, repr=False)
class Findings:
    """`summary` has a row for each task, method, learner, inputs and split, and `predictions` one
    for each of those and each scan. `comparisons` holds the paired tests, `sites` the results at
    each site, and `tuning` what each fold chose. `record` has the settings, how each column was
    read and who was left out, `maps` the brain maps by name, and `details` what only figures use.
    """

    summary: pd.DataFrame
    predictions: pd.DataFrame
    comparisons: pd.DataFrame
    sites: pd.DataFrame
    tuning: pd.DataFrame
    record: dict[str, Any]
    maps: dict[str, Map]
    details: dict[str, Any]

    @property
    def tasks(self) -> list[str]:
        return list(self.summary["task"].unique())

    def headline(self, table: pd.DataFrame, task: str, split: str = "cv") -> pd.DataFrame:
        """The rows of `table` that belong to the method that is saved."""
        keys = {"task": task, "split": split, **self.details["headline"]}
        return table[(table[list(keys)] == pd.Series(keys)).all(axis=1)]
