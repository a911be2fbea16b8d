"""Rewrites. A rule reads the graph and returns a patch; it never edits."""
