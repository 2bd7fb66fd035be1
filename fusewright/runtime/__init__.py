"""Everything that a call needs once kernels are built. Nothing here imports a compiler."""
