"""Recording how a residual is computed from parameters, and differentiating each step."""
