"""The GEMM skeleton's device code. `sm90.py` and `sm100.py` lay out the roles of the warps."""
