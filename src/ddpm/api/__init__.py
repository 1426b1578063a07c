"""The public functions. Each checks what it can without TensorFlow, and hands the work to the packages below."""
