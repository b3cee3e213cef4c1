"""Fits profiles to judgments, clicks and past queries. It scores with the code that serves."""
