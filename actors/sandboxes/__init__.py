"""The sandbox protocol and its backends."""
