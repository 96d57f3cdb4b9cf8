"""The parts of the pretrained photo encoder that need no TensorFlow."""
