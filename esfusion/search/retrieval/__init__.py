"""The trips that find and score the candidates."""
