"""Bundle adjustments and pose graphs that come from BAL and g2o files."""
