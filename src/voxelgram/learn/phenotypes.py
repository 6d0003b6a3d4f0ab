"""Phenotypes as features: imputed, encoded and scaled on the training subjects alone."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Scaler:
    mean: np.ndarray
    scale: np.ndarray

    def transform(self, values: np.ndarray) -> np.ndarray:
        """What is missing takes the training mean."""
        return np.nan_to_num(values - self.mean) * self.scale


@dataclass(frozen=True)
class Phenotypes:
    values: np.ndarray  # (subjects, columns): numbers and a 0/1 column a category; NaN if missing
    is_number: np.ndarray

    def scaler(self, train: np.ndarray) -> Scaler:
        """It centres every column, and brings numbers to unit variance.

        A column that does not vary in training, such as a category seen only later, becomes zero.
        """
        known = np.ma.masked_invalid(self.values[train])
        varies = np.ma.filled(known.max(axis=0) > known.min(axis=0), False)
        mean = np.ma.filled(known.mean(axis=0), 0)
        spread = np.nan_to_num(self.values[train] - mean).std(axis=0)
        return Scaler(mean, varies / np.where(self.is_number & varies, spread, 1))

    def features(self, train: np.ndarray) -> np.ndarray:
        return self.scaler(train).transform(self.values)
