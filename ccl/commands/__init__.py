"""One module for each command but `train`. Each has a function of its name that returns the results."""
