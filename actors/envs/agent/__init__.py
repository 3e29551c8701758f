"""The environment in which a program inside the sandbox owns the loop, and calls the policy as a model API."""
