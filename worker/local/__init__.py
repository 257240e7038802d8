"""`LocalSteps`: torch's optimizers step in the worker, and a hogwild one pushes the change now and then."""
