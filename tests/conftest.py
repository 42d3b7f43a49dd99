import torch

# The tests run in parallel, and their tensors are small.
torch.set_num_threads(1)
