"""What the backends that run on the worker's own machine share."""
