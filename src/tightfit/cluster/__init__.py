"""Runs one model over several machines. The client schedules and samples, and each node runs a range of layers."""
