"""Run normfold's results in each runtime that it names as a target."""
