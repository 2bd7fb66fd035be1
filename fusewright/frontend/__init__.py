"""Python functions to Graphs, by running them on proxies."""
