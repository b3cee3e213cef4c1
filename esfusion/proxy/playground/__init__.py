"""A page that shows each leg of a search beside the fused list."""
