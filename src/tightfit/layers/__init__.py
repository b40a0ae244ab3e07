"""The blocks that model families are made of: attention, MLA, Gated DeltaNet, MLPs, MoE, norms and RoPE."""
