"""One fused search, as generators that do no I/O. `plan.py` reads top to bottom."""
