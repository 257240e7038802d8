"""The kernels as their callers see them: what they take and return, and their machine code, loaded on first use.

Nothing here imports numba, which would double the time that a server takes to start.
"""
