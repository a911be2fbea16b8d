"""Check normfold's own changes, each alone."""
