"""The GPU back ends, in torch and Triton. Only this package and `integrations` import torch."""
