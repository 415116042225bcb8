"""Importing this before torch hides the GPUs from a process."""

import os

os.environ["CUDA_VISIBLE_DEVICES"] = ""
