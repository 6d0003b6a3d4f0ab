"""Folds, tuning, statistics and results."""
