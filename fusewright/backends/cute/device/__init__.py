"""The skeletons that emitted kernels are built on. Only these modules import the CuTe DSL.

They are ordinary Python that runs once, at compile time, and records GPU code as it goes. So a
`for` unrolls and an `if` specialises; what the GPU decides is written with `control.py`.
"""
