"""How the bubblewrap backend runs a task without an image. `sandbox` and `starter` run in the worker.

The rest runs under whichever Python the sandboxes have (3.9 or later), and imports little.
"""
