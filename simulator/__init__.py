"""Whatever produces activations: synthetic models, particles and pretrained decoders."""
