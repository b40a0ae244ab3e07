"""Commands that run to an end on top of the engine. Nothing below this package imports it."""
