"""The client of `sandloop serve`."""
