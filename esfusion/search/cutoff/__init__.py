"""The cut-off of a kNN leg that esfusion adds: `floor: auto`.

A kNN search returns its k nearest documents however far away they are, and no fixed score suits every model and index.
So the cut-off is what nonsense scores on this index. `nonsense.py` makes the probes, `probing.py` searches with them,
`floors.py` remembers the result, and `cut.py` applies it.
"""
