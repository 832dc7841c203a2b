"""Every CPU benchmark of convolutions and networks, in one report. It takes several minutes."""

import sys

from benchmarks import harness
from benchmarks.cpu import bandwidth, convolution, decoder, network

if __name__ == "__main__":
    suites = (*convolution.SUITES, *network.SUITES, *bandwidth.SUITES, *decoder.SUITES)
    sys.exit(harness.main(__doc__, suites))
