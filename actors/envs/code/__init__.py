"""The code environment: one answer, graded by hidden tests."""
