"""Ranking metrics and significance tests, shared by comparisons, tuning and experiments. No I/O."""
