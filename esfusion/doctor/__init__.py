"""Checks a config against a cluster, and says what to fix. It only reads and searches."""
