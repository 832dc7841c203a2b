"""Training a model: crops, batches, steps and checkpoints."""
