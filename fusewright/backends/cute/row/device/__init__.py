"""The row skeleton's device code."""
