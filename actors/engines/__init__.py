"""Engines sample tokens."""
