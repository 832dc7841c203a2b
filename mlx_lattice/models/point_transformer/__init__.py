"""Point Transformer V3, by Wu and others (CVPR 2024)."""
