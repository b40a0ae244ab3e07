"""Stand-ins for models that are too large to download: checkpoints with their sizes and tensor names, as sparse files.

Norms, routers, and the embedding and head rows of the tokens that ordinary text uses are random. The rest are holes,
which read as zeros. So each token goes to its own experts in each layer, and the answer is nonsense.
"""
