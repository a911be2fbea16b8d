"""Cut two models into matching segments, and compare those that differ."""
