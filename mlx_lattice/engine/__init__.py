"""What every operation is made of: coordinate sets, kernels, their maps, and fusion.

The packages that build on it use it freely. It is private to users, and knows no public type.
"""
