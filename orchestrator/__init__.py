"""What runs in the driver."""
