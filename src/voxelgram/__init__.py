"""Predict a diagnosis or a clinical score from brain scans."""

import lazy_loader

# Names load on first use, so that `voxelgram --help` imports neither Dask nor scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
