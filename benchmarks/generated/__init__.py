"""A search for wrong passes and false alarms among generated programs.

`strategies` draws a program of the `grammar`. `source` turns it into JAX code, and `exact`
evaluates it with mpmath, from which `truth` takes its Jacobian. `oracle` labels the program by
comparing the two, and `search` holds jaxcheck's verdict against that label.
"""
