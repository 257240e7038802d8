"""The compiled passes over a model's values. Each module compiles, or loads from the cache, when imported."""
