"""Ray, and the actors that a run starts on it."""
