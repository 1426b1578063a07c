"""The UNet, and what any Keras model needs to take its place. Nothing here knows about diffusion."""
