"""What runs in Ray actors."""
