"""Device code that all skeletons share. Only `device` packages import the CuTe DSL.

Device code is ordinary Python that runs once, at compile time, and records GPU code as it goes.
So a `for` unrolls and an `if` specialises. What the GPU decides is written with `control.py`.
"""
