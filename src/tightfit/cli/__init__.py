"""The command line: each command parses its flags, calls the engine or a job, and prints the result."""
