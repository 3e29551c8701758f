"""Model code that engines and learners share."""
