"""The tables that only servers hold: initializing them, giving ids their rows, and searching them."""
