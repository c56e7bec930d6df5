"""One rank of test_sharded.py: a patched model under DDP and FSDP gets the stock gradient of all ranks' batches."""

import itertools
import sys
import warnings

import peft
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from sumexp.transformers import patch, token_logprobs
from tiny_models import assert_same_gradients, batch, gradients, tiny

warnings.filterwarnings("error", "sumexp")  # as from a patch that could not be tried
kind, rank, ranks, store = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
dist.init_process_group("gloo" if kind == "cpu" else "nccl", f"file://{store}", rank=rank, world_size=ranks)
mesh = init_device_mesh(kind, (ranks,))


def build(head):
    model = tiny("gemma2", final_logit_softcapping=2.0, tie_word_embeddings=head == "tied").to(kind)
    if head == "adapter":
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)
    return model


def sharded(units, **options):
    def wrap(model):
        for unit in (*model.model.layers, *units(model), model):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
        return model

    return wrap


def stock_losses(model, inputs):
    outputs, tokens = model(**inputs), inputs["input_ids"]
    return outputs.loss, outputs.logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean()


def check(wrap, head, is_patched_first, tolerance=1e-5):
    """Accumulates the gradients of a loss and of log-probabilities, over two rounds."""
    model, stock = wrap(patch(build(head))) if is_patched_first else patch(wrap(build(head))), build(head)
    for start in (0, ranks):
        batches = [batch(start + each, kind) for each in range(ranks)]
        expected = [stock_losses(stock, each) for each in batches]
        (sum(map(sum, expected)) / ranks).backward()
        outputs = model(**batches[rank])
        assert outputs.logits is None
        outputs.loss.backward()
        mean = token_logprobs(model, batches[rank]["input_ids"]).mean()
        mean.backward()
        assert_close((outputs.loss, mean), expected[rank], rtol=tolerance, atol=0)
    found = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in gradients(model).items()}
    assert_same_gradients(found, gradients(stock), 10 * tolerance)


def check_fsdp1(head):
    """With a unit for each linear layer, as PEFT's policy makes for those that learn. All ranks take one batch."""
    stock, inputs = build(head), batch(0, kind)
    policy, device = ModuleWrapPolicy([torch.nn.Linear]), stock.device
    model = FullyShardedDataParallel(
        patch(build(head)), auto_wrap_policy=policy, device_id=device, use_orig_params=True
    )
    for each in (model, stock):
        each(**inputs).loss.backward()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        assert_same_gradients(gradients(model), gradients(stock), 1e-4)


def head_alone(model):
    return [model.lm_head]


for head, is_patched_first in itertools.product(("tied", "own", "adapter"), (True, False)):
    check(lambda model: DistributedDataParallel(model, find_unused_parameters=True), head, is_patched_first)
    check(sharded(lambda model: []), head, is_patched_first)
    if head != "tied":
        check(sharded(head_alone), head, is_patched_first)
        check(sharded(lambda model: [[model.model.norm, model.lm_head]]), head, is_patched_first)
check(sharded(lambda model: [[model.model.embed_tokens, model.model.norm, model.lm_head]]), "tied", True)
check(sharded(head_alone, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)), "own", True, 1e-2)
check_fsdp1("own")
check_fsdp1("adapter")
dist.destroy_process_group()
