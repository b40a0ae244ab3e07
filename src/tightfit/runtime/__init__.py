"""Runs requests on a loaded model: the scheduler, the block manager, the sampler and the model runner."""
