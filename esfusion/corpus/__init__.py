"""Documents: reading them from files, loading them into an index, and asking that index for them."""
