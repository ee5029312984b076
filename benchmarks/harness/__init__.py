"""The scheduler, the workers and the cases of `benchmarks/accelerator.py`."""
