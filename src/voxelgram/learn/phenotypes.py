"""Phenotypes as features: imputed, encoded and scaled on the training subjects alone."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Phenotypes:
    values: np.ndarray  # (subjects, columns): numbers and a 0/1 column a category; NaN if missing
    is_number: np.ndarray

    def features(self, train: np.ndarray) -> np.ndarray:
        """Centred columns, numbers at unit variance, with the training mean for what is missing.

        A column that does not vary in training, such as a category seen only later, is all zero.
        """
        known = np.ma.masked_invalid(self.values[train])
        varies = np.ma.filled(known.max(axis=0) > known.min(axis=0), False)
        features = np.nan_to_num(self.values - np.ma.filled(known.mean(axis=0), 0)) * varies
        return features / np.where(self.is_number & varies, features[train].std(axis=0), 1)
