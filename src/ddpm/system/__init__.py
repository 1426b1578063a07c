"""The process and its devices: loading TensorFlow, TPUs, strategies, memory, progress and random numbers."""
