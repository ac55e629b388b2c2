from pallas_kernels.checks.tuning import Tuned, Workload, median_seconds, tune

__all__ = ["Tuned", "Workload", "median_seconds", "tune"]
