"""Models that tests name as file.py:function."""

import math
import random

import numpy as np
import torch
from torch import nn


def tanh64(input_shape, num_classes):
    return nn.Sequential(nn.Linear(input_shape[0], 5), nn.Tanh(), nn.Linear(5, num_classes)).double()


def batch_norm64(input_shape, num_classes):
    return nn.Sequential(nn.Linear(input_shape[0], 5), nn.BatchNorm1d(5), nn.Linear(5, num_classes)).double()


class Noisy(nn.Module):
    """Draws from every generator that a model might use, and has a BatchNorm and an unsaved buffer."""

    def __init__(self, input_shape, num_classes):
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(), nn.Linear(math.prod(input_shape), 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Dropout(0.2)
        )
        self.head = nn.Linear(24, num_classes)
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.calls += 1
            x = x + 0.01 * (torch.randn_like(x) + np.random.rand() + random.random() + self.calls)
        return self.head(self.body(x))


class Fragile(nn.Linear):
    def __init__(self, input_shape, num_classes):
        super().__init__(input_shape[0], num_classes)

    def forward(self, x):
        if self.training and len(x) == 13:
            raise ValueError("thirteen is unlucky")
        return super().forward(x)
