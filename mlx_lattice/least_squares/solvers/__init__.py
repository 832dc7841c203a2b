"""Levenberg–Marquardt, and the linear solvers under it."""
