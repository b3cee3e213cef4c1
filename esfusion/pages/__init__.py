"""One-file HTML pages and their plots, for the commands that write a report."""
