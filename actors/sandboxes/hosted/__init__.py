"""What is the same on every service and container engine: all that each must do is run a script and return text."""
