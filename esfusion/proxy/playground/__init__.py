"""A page that shows each leg of a search beside the fused list, and on which people judge the hits."""
