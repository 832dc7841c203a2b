"""Pictures of clouds, training runs and scores."""
