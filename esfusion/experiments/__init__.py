"""Live experiments: running their arms, their log, and what the log shows."""
