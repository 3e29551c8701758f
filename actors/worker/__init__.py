"""The env worker and one episode's life."""
