"""The fusion rule of the GEMM skeleton: which work runs in an epilogue, and on which columns."""
