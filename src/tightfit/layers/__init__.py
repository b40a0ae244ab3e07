"""The blocks that model families are made of: attention, MLPs, mixtures of experts, norms and rope."""
