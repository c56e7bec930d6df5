#!/usr/bin/env python3
"""Attention over padded sequences, from NumPy to the GPU if there is one and back, checked against float64."""

import sys

import numpy as np

import sumexp

BATCH, HEADS, TOKENS, WIDTH = 2, 12, 100, 64


def attention(q: sumexp.Tensor, k: sumexp.Tensor, v: sumexp.Tensor, keep: sumexp.Tensor) -> sumexp.Tensor:
    """Each input is (batch, tokens, heads * width). Splitting and transposing the heads copies nothing."""
    q, k, v = (x.reshape(BATCH, TOKENS, HEADS, WIDTH).transpose(0, 2, 1, 3) for x in (q, k, v))
    weights = sumexp.softmax(q @ k.mT, temperature=WIDTH**0.5, mask=keep[:, None, None, :])
    return (weights @ v).transpose(0, 2, 1, 3).reshape(BATCH, TOKENS, -1)


def exact(q: np.ndarray, k: np.ndarray, v: np.ndarray, keep: np.ndarray) -> np.ndarray:
    q, k, v = (x.astype(np.float64).reshape(BATCH, TOKENS, HEADS, WIDTH) for x in (q, k, v))
    weights = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / WIDTH**0.5) * keep[:, None, None, :]
    return np.einsum("bhij,bjhd->bihd", weights / weights.sum(-1, keepdims=True), v).reshape(BATCH, TOKENS, -1)


def main() -> int:
    device = "cuda" if sumexp.cuda_device_count() > 0 else "cpu"
    q, k, v = np.random.default_rng(0).standard_normal((3, BATCH, TOKENS, HEADS * WIDTH), np.float32)
    keep = np.arange(TOKENS) < np.array([[TOKENS], [37]])
    result = sumexp.to_numpy(attention(*(sumexp.from_numpy(x).to_device(device) for x in (q, k, v, keep))))
    error = np.abs(result - exact(q, k, v, keep)).max()
    print(f"attention on {device}: largest error against float64 is {error:.1e}")
    return 0 if error < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
