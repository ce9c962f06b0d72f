"""The frozen encoders: the VAE, the text encoder and CLIP's vision tower."""
