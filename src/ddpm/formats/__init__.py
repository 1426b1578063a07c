"""Weights in and out: our checkpoints, the authors' checkpoints, diffusers and SavedModel."""
