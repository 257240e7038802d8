"""Sparse gradients, and embedding tables that live only on the servers."""
