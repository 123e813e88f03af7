"""Board identification, installation checks and sensor readings."""
