"""The GEMM skeleton, for Hopper and SM100: its schedules, their cost, and its emitter."""
