"""Where the Triton kernels' tests run: on a GPU if there is one, otherwise in the interpreter."""

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
