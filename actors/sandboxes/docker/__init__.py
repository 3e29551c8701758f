"""Containers of Docker or Podman, on one host or several."""
