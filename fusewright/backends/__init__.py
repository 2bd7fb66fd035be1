"""Backends turn a scheduled kernel into something that runs. `ir/backend.py` has the protocol."""
