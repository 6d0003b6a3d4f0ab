"""Predict a diagnosis or a clinical score from brain scans."""
