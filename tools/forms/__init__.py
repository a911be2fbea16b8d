"""Single sites in each form that normfold could write, for the tables of costs."""
