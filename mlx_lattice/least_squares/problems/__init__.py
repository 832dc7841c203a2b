"""Bundle adjustments and pose graphs that come from BAL, g2o and TORO files."""
