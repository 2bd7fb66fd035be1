"""The build pool: kernels are compiled in parallel, outside the caller's process.

    caller                          server                     worker
    batch.py claims a core and      server.py imports the      is forked for one kernel, runs the
    a cache entry, and client.py    compiler once, and forks   backend's `build`, and exits
    asks for a worker

Only the caller publishes cache entries, so a worker can die at any moment. The server is a new
interpreter that knows nothing of the caller's `__main__`, and it never imports PyTorch.
"""
