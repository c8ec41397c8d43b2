"""Our speed beside that of other servers and methods. `python -m benchmarks.speed --help`."""
