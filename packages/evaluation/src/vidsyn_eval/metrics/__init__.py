"""Pure functions of frames, embeddings and boxes."""
