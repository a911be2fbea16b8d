"""Make up the inputs on which a difference would show."""
