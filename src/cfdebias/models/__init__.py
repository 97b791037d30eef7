"""Encoders, losses, training and inference. No other package imports torch."""

import os

# On a GPU, torch 2.13 computes outer products with Triton, which fails without a C compiler
# (pytorch#196977). torch reads this variable at import time.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")

# Defined here so that options and settings can list the precisions without importing torch.
PRECISIONS = ("auto", "fp32", "bf16")
