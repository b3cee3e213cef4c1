"""Measurements on real engines. Run them from the checkout, as `python -m benchmarks.NAME`."""
