"""Whole jobs, from options to files: a benchmark, an experiment, the demo."""
