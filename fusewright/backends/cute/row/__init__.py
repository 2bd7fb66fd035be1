"""The row skeleton: its variants and its emitter."""
