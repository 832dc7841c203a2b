"""From point-cloud files to what a network sees: voxels, features and labels."""
