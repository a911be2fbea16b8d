"""What each runtime can do, as data."""
