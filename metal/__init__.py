"""Metal shaders, and the emulator that runs them without a Mac."""
