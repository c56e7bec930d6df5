#!/usr/bin/env python3
"""Builds each causal language model of the installed transformers, tiny, and compares it patched and stock.

Prints a verdict for each, and the counts. Fails if any differs in its loss or a gradient, or if under 90% are served.
"""

import argparse
import collections
import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import sumexp.transformers

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, LENGTH, MOST_PARAMETERS = 131, 12, 30_000_000

# A config's setting gets the value of the first line that names it, if the config has that setting.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd emb_dim embed_dim embedding_size embedding_dim input_embedding_size "
    "output_embedding_size word_embed_proj_dim attention_hidden_size lru_width",
    48: "intermediate_size ffn_dim n_inner d_inner dff d_ff dim_ff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    16: "head_dim d_head dim_head kv_channels global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim index_head_dim swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok moe_k moe_topk linear_num_key_heads linear_num_value_heads "
    "index_n_heads",
    1: "n_group topk_group n_groups mamba_n_groups",
}
DEPTHS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "depth"]
# Values that make a missed scale, cap or auxiliary loss show.
TELLING = {
    "logit_scale": 0.4, "logits_scaling": 3.0, "lm_head_multiplier": 0.6, "final_logit_softcapping": 1.5,
    "logits_soft_cap": 1.5, "output_logit_soft_cap": 1.5, "unpadded_vocab_size": VOCABULARY - 3,
    "output_router_logits": True, "is_decoder": True, "use_cache": False,
}  # fmt: skip
# Sizes that depend on each other in ways of a model's own.
LATENT_ATTENTION = {"head_dim": 8}
MAMBA_HEADS = {"mamba_n_heads": 4, "mamba_d_head": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPECIAL = {
    "axk1": LATENT_ATTENTION,
    "bamba": MAMBA_HEADS,
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [2, 2, 4]}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v3": LATENT_ATTENTION,
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 32, "adapter_output_size": 32},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 2, "num_hidden_layers": 2, "mlp_layer_types": None},
    "dots3_note_vision_encoder": {"adapter_in_dim": 32, "adapter_out_dim": 32},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "granitemoehybrid": MAMBA_HEADS,
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": LATENT_ATTENTION,
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4, "head_dim": 24},
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "local"],
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,  # it seeds its dropout afresh, so two stock steps would differ
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
    "youtu": LATENT_ATTENTION,
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, depth):
    """The settings of a tiny config of this kind."""
    defaults, settings = config.to_dict(), {}
    for size, names in SIZES.items():
        settings |= {name: size for name in names.split() if name in defaults}
    settings |= {name: value for name, value in TELLING.items() if name in defaults}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in defaults.items():
        if name == "per_layer_config":
            settings[name] = {}
        elif isinstance(vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = value | shrunk(getattr(config, name), depth)
        elif name in DEPTHS and isinstance(value, int):
            settings[name] = min(value, depth)
        elif isinstance(value, list) and len(value) == layers:
            settings[name] = value[:depth]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            is_small = isinstance(value, int) and value < 3
            settings[name] = value if is_small else 1 if name[:3] in ("pad", "bos", "eos") else VOCABULARY - 1
    return settings | SPECIAL.get(config.model_type, {})


def build(model_type, depth):
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind(), depth))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
    for parameter in model.get_output_embeddings().parameters() if model.get_output_embeddings() else ():
        torch.nn.init.normal_(parameter, std=0.3)  # logits far enough from 0 to feel a cap, and a bias
    return model


def step(model):
    torch.manual_seed(1)
    tokens = torch.randint(3, 100, (2, LENGTH))
    images = {"pixel_values": torch.rand(2, 3, 224, 224)} if model.config.model_type == "git" else {}
    outputs = model(input_ids=tokens, labels=tokens.masked_fill(torch.rand(tokens.shape) < 0.3, -100), **images)
    outputs.loss.backward()
    results = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return results | {"loss": outputs.loss.detach()}, outputs.logits


def verdict(model_type):
    """Gives "served", "refused", "differs" or "not built", and a reason."""
    for depth in (2, 6):  # some need a layer of each kind
        try:
            model = build(model_type, depth)
            expected, _ = step(copy.deepcopy(model))
            if not all(each.isfinite().all() for each in expected.values()):
                raise ArithmeticError("the stock step is not finite")
            break
        except Exception as error:
            failure = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    else:
        return "not built", failure
    try:
        sumexp.transformers.patch(model)
    except sumexp.transformers.UnsupportedModelError as error:
        return "refused", str(error).partition(": ")[2]
    found, logits = step(model)
    if logits is not None or found.keys() != expected.keys():
        return "differs", "it holds logits, or has other gradients"
    # A gradient that is 0 in exact arithmetic, such as that of a key's bias, is all rounding.
    noise = 1e-6 * max(each.norm() for each in expected.values())
    for name, stock in expected.items():
        if not (found[name] - stock).norm() <= (1e-5 if name == "loss" else 1e-4) * stock.norm() + noise:
            return "differs", f"{name}, by {(found[name] - stock).norm() / stock.norm():.1e}"
    return "served", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=MODEL_TYPES, help="such as llama; all by default")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for model_type in parser.parse_args().model_types:
        outcome, reason = verdict(model_type)
        counts[outcome] += 1
        print(f"{model_type:<28}{outcome:<11}{reason}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {outcome}" for outcome, n in counts.items()))
    return int(counts["differs"] > 0 or counts["served"] < max(9 * counts["refused"], 1))


if __name__ == "__main__":
    sys.exit(main())
