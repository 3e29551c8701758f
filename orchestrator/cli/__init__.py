"""The sandloop command."""
