"""The profile `compat`: the answer that the engine which defines a syntax would give."""
