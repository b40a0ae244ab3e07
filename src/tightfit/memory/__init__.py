"""Everything that fits a model into a memory budget: the plan, and the weight store that carries it out.

The files are easiest to read in the order that a load goes through them:

1. `layer_needs`: what a model family declares about its weights, scratch and state.
2. `weight_map`: those needs, matched to a checkpoint's tensors and measured.
3. `budget`: the ceiling, and what the process takes outside the arena.
4. `planner` and `weight_planner`: a pure function from the weight map, a `workload` and the budget to a `plan`.
5. `weight_store`: allocates the arena and divides it as the plan says. In its `elastic_region`, KV pages, scratch and
   the `hole` that pays for `loans` take memory from the `resident_weights`.
6. `layer_weights`: the handle through which a block uses its weights. Behind it, `weight_streamer` supplies the dense
   weights and `expert_cache` the experts, in the slots that `slot_layout` sizes.

With a GPU, `gpu_planner`, `host_cache` and `offloaded_experts` add the host's memory as a tier between it and the disk.
"""
