"""Speed and memory beside the best alternatives. Run `python -m benchmarks --help`."""
