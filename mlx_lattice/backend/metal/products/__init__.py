"""The products over a kernel map: convolution, its weight gradient, and their depthwise forms."""
