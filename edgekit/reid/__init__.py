"""Re-identification: embeddings of people."""
