"""Saving a run's state, and carrying on from it."""
