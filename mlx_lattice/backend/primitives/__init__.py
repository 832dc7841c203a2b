"""Each primitive, with its gradients and its handling of empty input, above all three routes."""
