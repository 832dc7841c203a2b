"""Running a model on clouds of any size, and on many files."""
