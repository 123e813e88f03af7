"""What is particular to tracking people."""
