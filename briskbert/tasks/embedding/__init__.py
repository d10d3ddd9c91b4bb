"""Embeddings: one vector for each text, such that like texts have like vectors."""
