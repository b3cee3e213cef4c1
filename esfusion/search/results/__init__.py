"""The last trip, and the response."""
