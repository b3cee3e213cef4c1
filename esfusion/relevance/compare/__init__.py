"""`esfusion compare`: runs the same queries under several profiles, and measures the rankings."""
