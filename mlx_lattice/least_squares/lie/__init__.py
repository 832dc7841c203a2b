"""The Lie groups SO(3), SE(3) and SE(2)."""
