"""sandloop as other trainers expect it."""
