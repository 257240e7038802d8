"""`LocalSteps`: torch's optimizers step in the worker, which pushes the change now and then."""
