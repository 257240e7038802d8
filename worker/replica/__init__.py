"""A worker's own copy of the model, and how values move to and from it."""
