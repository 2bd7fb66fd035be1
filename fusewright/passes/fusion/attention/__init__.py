"""Finding attention, and putting it in the form of a GEMM so that it gets the same epilogues."""
