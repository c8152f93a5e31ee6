"""A tiny model of any architecture in transformers, and the ways in which transformers loads one."""

import contextlib
import re
from unittest import mock

import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from .models import spread, unpacked

LAYERS = 4

# For each setting of a config, the first pattern that matches its whole name gives its value.
SIZES = {
    r".*vocab_size.*": 160,
    r"(hidden|embedding|input_embedding|output_embedding)_size|n_embd|d_model|emb_dim|word_embed_proj_dim": 64,
    r"lru_width|embed_dim": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|n_inner|d_inner|dff|dim_ff|feed_forward_size": 96,
    r"num_(hidden_)?layers|n_layers?|(num_)?(en|de)coder_layers|depth": LAYERS,
    r".*(attention|key_value|kv|key|value|index_n|linear_num)_heads|n_heads?|num_heads|o_groups": 2,
    r"qk_rope_head_dim|rotary_dim": 32,
    r"qk_head_dim": 64,
    r".*head_dim|.*lora_rank|dim_head|d_head|kv_channels|hidden_size_per_layer_input": 32,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|moe_top_k": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(mamba_d_|ssm_)?state(_size)?|(mamba_)?chunk_size|index_topk": 8,
    r"mamba_n(um)?_heads|n_mamba_heads": 4,
    r"num_kv_shared_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len": 128,
    r"(pad|bos|eos|sep|cls|decoder_start)_token_id": 1,
}
_HEAD = {"head_dim": 32}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 4, "hc_lowrank": 32}
_ASSISTED = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 160, "head_dim": 32}
_ASSISTED |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "global_head_dim": 32}
SPECIAL = {
    "bailing_hybrid": {"n_group": 1, "num_group": 1},
    "blt": {"encoder_hash_byte_group_vocab": 160},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 64, "per_layer_config": {}},
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text"} | _ASSISTED},
    "gemma4_unified_assistant": {"text_config": {"model_type": "gemma4_unified_text"} | _ASSISTED},
    "glm5_next_text": {"index_kpool": 4, "qk_rope_head_dim": 0, "qk_head_dim": 32, "head_dim": 0, "swiglu_limit": 0.9},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "ministral": _HEAD,
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen4_exp_text": _INDEXER,
    "qwen4_moe_text": _INDEXER,
    "qwen4_text": _INDEXER,
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"qk_dim_factor": 1.0, "chunk_size": 64, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config, special):
    """Return the settings that make a config small."""
    values, settings = config.to_dict(), {}
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(
            part := getattr(config, key, None) if isinstance(value, dict) else None, transformers.PreTrainedConfig
        ):
            settings[key] = {"model_type": part.model_type} | shrunk(part, SPECIAL.get(part.model_type, {}))
        elif size is not None and (type(value) is int or (value is None and re.search("experts|key_value_heads", key))):
            settings[key] = size
        elif isinstance(value, list) and len(value) == depth:  # one entry for each layer, of which each kind is kept
            kinds = list(dict.fromkeys(map(repr, value)))
            kinds = [kinds[0]] * (LAYERS - len(kinds)) + kinds[:LAYERS]
            settings[key] = [size or next(each for each in value if repr(each) == kind) for kind in kinds]
    return settings | special


def tiny(kind, model_class=None, **more):
    """Its matrices are large enough for a wrong one to show in the logits."""
    model_class = model_class or getattr(transformers, CAUSAL[kind])
    config_class = model_class.config_class
    special = SPECIAL.get(config_class.model_type, {}) | more
    config = config_class(
        **shrunk(config_class(**special if "assistant" in kind else {}), special), attn_implementation="eager"
    )
    with torch.device("meta"):
        assert (count := model_class(config).num_parameters()) < 2e7, f"{kind} has {count} parameters"
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not re.search("A_log|conv|norm", name):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def _weight(codes, scales, block, dtype):
    values, block = (unpacked(codes), (1, 32)) if codes.dtype == torch.int8 else (codes.float(), block)
    return (values * spread(scales.float(), block, values.shape)).to(dtype)


def _linear(x, codes, scales, block, bias=None, *_):
    return torch.nn.functional.linear(x, _weight(codes, scales, block, x.dtype), bias)


def _grouped(x, codes, scales, offsets, counts, block):
    return torch.cat([_linear(*each, block) for each in zip(x.split(counts.tolist()), codes, scales, strict=True)])


@contextlib.contextmanager
def as_on_a_gpu():
    """transformers then keeps FP8, and builds its own layers for it. Only their products are replaced."""
    with (
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
        mock.patch.object(finegrained_fp8, "fp8_linear", _linear),
        mock.patch.object(finegrained_fp8, "fp8_grouped_matmul", _grouped),
    ):
        yield


@torch.no_grad()
def run(model_class, folder):
    """Return a loaded model, its complaints, and its logits."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
    model, info = model_class.from_pretrained(folder, **options)
    ids = torch.arange(3, 99, 8)[None]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    if "assistant" in model.config.model_type:  # it continues from another model's states
        text = model.config.text_config
        states = torch.linspace(-1, 1, 12 * 32).view(12, 32).expand(1, text.num_key_value_heads, 12, 32).to(model.dtype)
        inputs["inputs_embeds"] = torch.linspace(-1, 1, 2 * model.config.backbone_hidden_size).to(model.dtype)[
            None, None
        ]
        inputs["shared_kv_states"] = dict.fromkeys(text.layer_types, (states, states))
    torch.manual_seed(0)
    logits = model(input_ids=ids, use_cache=False, **inputs).logits.float()
    return model, {key: sorted(value) for key, value in info.items() if value}, logits


def assert_loads_as(model_class, folder, plain, is_fp8):
    """A checkpoint gives the weights and the logits of its dequantized copy."""
    expected, complaints, logits = run(model_class, plain)
    assert logits.isfinite().any()

    def compare():
        model, own_complaints, own_logits = run(model_class, folder)
        assert own_complaints == complaints
        # Some models take another way to the same sums once they are quantized, and bf16 then rounds otherwise.
        assert (own_logits - logits).nan_to_num(0).norm() <= (1e-4 if is_fp8 else 0.02) * logits.nan_to_num(
            0, 0, 0
        ).norm()
        assert torch.equal(own_logits.isfinite(), logits.isfinite())
        return model.state_dict()

    state = compare()
    for name, tensor in expected.state_dict().items():
        assert (state[name].dtype, torch.equal(state[name], tensor)) == (tensor.dtype, True), name
    if is_fp8:
        with as_on_a_gpu():
            assert any(tensor.dtype == torch.float8_e4m3fn for tensor in compare().values())
