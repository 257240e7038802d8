"""Using a shared model with no optimizer."""
