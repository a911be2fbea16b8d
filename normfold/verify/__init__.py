"""Running models and comparing their numbers. Knows nothing of the rules it judges."""
