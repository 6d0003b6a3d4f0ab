"""The passes over the scans, as Dask graphs that end in small exact summaries."""
