"""Local engines and the demo."""
