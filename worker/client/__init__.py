"""Requests to a model's servers, with retries and rejoins. No torch and no numba."""
