#!/usr/bin/env python3
"""GPT-2's perplexity on 128 tokens of English, through sumexp.log_softmax and again in float64.

The first run needs the transformers package, and downloads the model. With --logits it saves what the model gave, and
later runs read that instead, so they work on a machine that has no model.
"""

import argparse
import math
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import sumexp

TOKENS = 128
# The opening of Charles Darwin's "On the Origin of Species", 1859.
TEXT = (
    "When on board H.M.S. Beagle, as naturalist, I was much struck with certain facts in the distribution of the "
    "inhabitants of South America, and in the geological relations of the present to the past inhabitants of that "
    "continent. These facts seemed to me to throw some light on the origin of species, that mystery of mysteries, as "
    "it has been called by one of our greatest philosophers. On my return home, it occurred to me, in 1837, that "
    "something might perhaps be made out on this question by patiently accumulating and reflecting on all sorts of "
    "facts which could possibly have any bearing on it. After five years' work I allowed myself to speculate on the "
    "subject, and drew up some short notes."
)


def run_model(name: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """The logits at each position, and the token that came next."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[0, : TOKENS + 1]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name)(tokens[None, :-1]).logits[0]
    return logits.numpy(), tokens[1:].numpy()


def load_or_run(path: Path | None, name: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    if path is None:
        return run_model(name)
    files = path.with_suffix(".npy"), path.with_suffix(".targets.npy")
    if not path.exists():
        for file, array in zip(files, run_model(name), strict=True):
            np.save(file, array)
    return np.load(files[0]), np.load(files[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--logits", type=Path, help="a .npy file to read if it exists, and to write if not")
    parser.add_argument("--device", default="cuda" if sumexp.cuda_device_count() else "cpu")
    options = parser.parse_args()
    logits, targets = load_or_run(options.logits, options.model)
    picked = np.arange(len(targets)), targets

    logs = sumexp.to_numpy(sumexp.log_softmax(sumexp.from_numpy(logits).to_device(options.device)))
    perplexity = math.exp(-logs[picked].mean(dtype=np.float64))

    wide = logits.astype(np.float64)
    exact = math.exp((np.logaddexp.reduce(wide, axis=1) - wide[picked]).mean())
    print(f"{logits.shape} logits on {options.device}: perplexity {perplexity:.6f}, in float64 {exact:.6f}")
    return int(not math.isclose(perplexity, exact, rel_tol=1e-6))


if __name__ == "__main__":
    sys.exit(main())
