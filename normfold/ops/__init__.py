"""The table of ops: what every part of normfold knows about each, by domain and name."""
