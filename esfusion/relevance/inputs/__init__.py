"""Reads the user's queries, judgments and search bodies, and makes searches of them."""
