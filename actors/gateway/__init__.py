"""The model API that agents inside sandboxes call."""
