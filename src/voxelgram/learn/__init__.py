"""Estimators on arrays that fit in memory."""
