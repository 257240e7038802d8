"""What `hogwild.lightning` and `hogwild.transformers` are made of."""
