"""The two IRs. A Graph says what to compute, a Program says which kernels compute it."""
