import os

import torch

# Triton reads this when it is first imported. With no GPU, its kernels run in its interpreter.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
