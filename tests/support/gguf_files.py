"""Writes a checkpoint as llama.cpp's files, with no download, and with mistakes where a test wants them.

This shares nothing with the code behind --weights, and the real tests show that llama.cpp runs what it writes.
"""

import json
import re
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_vl_text": "qwen3vl"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "mixtral": "llama"}
PROJECTORS = {"idefics3": "idefics3", "qwen3_vl": "qwen3vl_merger", "minicpmv4_6": "minicpmv4_6"}
TEXT_TENSOR = re.compile(r"(?:llm\.)?(lm_head\..*)|(?:llm\.)?model\.(?:\w+_model\.)?((?:embed_tokens|layers|norm)\..*)")
TOWER_NAMES = {  # those that the gguf package doesn't map
    r"visual\.merger\.norm": "v.post_ln",
    r"visual\.merger\.linear_fc1": "mm.0",
    r"visual\.merger\.linear_fc2": "mm.2",
    r"merger\.mlp\.0\.pre_norm": "mm.input_norm",
    r"merger\.mlp\.0\.linear_1": "mm.up",
    r"merger\.mlp\.0\.linear_2": "mm.down",
    r".*vit_merger\.layer_norm1": "v.vit_merger.ln1",
    r".*vit_merger\.self_attn\.(\w+)_proj": r"v.vit_merger.attn_\1",
    r".*vit_merger\.pre_norm": "v.vit_merger.ds_ln",
    r".*vit_merger\.linear_1": "v.vit_merger.ds_ffn_up",
    r".*vit_merger\.linear_2": "v.vit_merger.ds_ffn_down",
}


def read_tensors(folder):
    from safetensors.torch import load_file

    return {name: tensor.float().numpy() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_model(folder, path, kind="F16", *, skip=(), edit=None):
    """The text model. `skip` leaves out steps of the conversion: permute, offset, exp or tile.

    `edit` may change the dict of converted tensors before they are quantised.
    """
    from transformers import AutoConfig

    whole = AutoConfig.from_pretrained(folder)
    config = whole.get_text_config()
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.__members__.get(f"MOSTLY_{kind}", gguf.LlamaFileType.ALL_F32))
    _describe_text(writer, config, whole)
    _describe_tokenizer(writer, folder, config)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors = {}
    for name, values in _with_stacked_experts(read_tensors(folder)).items():
        if match := TEXT_TENSOR.fullmatch(name):
            name = match[1] or "model." + match[2].replace("dt_bias", "dt_proj.bias")
            tensors[names.get_name(name, (".weight", ".bias"))] = _convert(name, values, config, skip)
    return _finish(writer, tensors, kind, edit)


def write_mmproj(folder, path, kind="F16"):
    from transformers import AutoConfig, AutoImageProcessor

    config = AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, "clip")
    _describe_tower(writer, config, AutoImageProcessor.from_pretrained(folder))
    tensors = {}
    for name, values in read_tensors(folder).items():
        if not TEXT_TENSOR.fullmatch(name):
            tensors[_tower_name(name, config.vision_config)] = values
    if (patches := tensors["v.patch_embd.weight"]).ndim == 5:
        tensors["v.patch_embd.weight"], tensors["v.patch_embd.weight.1"] = patches[:, :, 0], patches[:, :, 1]
    return _finish(writer, tensors, kind)


def _with_stacked_experts(tensors):
    stacks = {}
    for name in sorted(name for name in tensors if re.search(r"\.experts\.\d\.", name)):
        stacks.setdefault(re.sub(r"\.experts\.\d\.", ".experts.", name), []).append(tensors.pop(name))
    return tensors | {name: np.stack(stack) for name, stack in stacks.items()}


def _convert(name, values, config, skip):
    if ARCHITECTURES[config.model_type] == "llama" and re.search(r"[qk]_proj", name) and "permute" not in skip:
        return values.reshape(-1, 2, _head_width(config) // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if config.model_type != "qwen3_5_text":
        return values
    if name.endswith("norm.weight"):
        return values if "linear_attn" in name or "offset" in skip else values + 1
    if name.endswith("A_log") and "exp" not in skip:
        values = -np.exp(values)
    if "linear_attn" not in name:
        return values
    values = values.squeeze(1) if "conv1d" in name else values
    return values if "tile" in skip else _tile_value_heads(name, values, config)


def _tile_value_heads(name, values, config):
    groups, heads = config.linear_num_key_heads, config.linear_num_value_heads
    first = 2 * groups * config.linear_key_head_dim if re.search("qkv|conv1d", name) else 0
    rows = values.T if "out_proj" in name else values
    by_head = np.split(rows[first:], heads)
    order = [group * (heads // groups) + member for member in range(heads // groups) for group in range(groups)]
    rows = np.concatenate([rows[:first], *(by_head[head] for head in order)])
    return rows.T if "out_proj" in name else rows


def _head_width(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _describe_text(writer, config, whole):
    head = _head_width(config)
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(head * rope.get("partial_rotary_factor", 1)))
    if config.model_type == "mixtral":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if "mrope_section" in rope:
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    if config.model_type == "qwen3_vl_text":
        writer.add_num_deepstack_layers(len(whole.vision_config.deepstack_visual_indexes))
    if config.model_type == "qwen3_5_text":
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_value_head_dim * config.linear_num_value_heads)
        writer.add_full_attention_interval(config.layer_types.index("full_attention") + 1)


def _describe_tokenizer(writer, folder, config):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = {index: text for text, index in tokenizer.get_vocab().items()}
    if "ĊĊ" not in texts.values():  # libmtmd wants one token for two newlines, which the tiny vocabularies lack
        texts[config.vocab_size - 1] = "ĊĊ"
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(tokenizer.added_tokens_decoder, gguf.TokenType.CONTROL)
    merges = json.loads((folder / "tokenizer.json").read_text())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm" if config.model_type == "llama" else "qwen2")
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in range(config.vocab_size)])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in range(config.vocab_size)])
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _describe_tower(writer, config, processor):
    tower = config.vision_config
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(PROJECTORS[config.model_type])
    writer.add_vision_projection_dim(config.get_text_config().hidden_size)
    writer.add_vision_patch_size(tower.patch_size)
    writer.add_vision_embedding_length(tower.hidden_size)
    writer.add_vision_feed_forward_length(tower.intermediate_size)
    writer.add_vision_block_count(getattr(tower, "depth", None) or tower.num_hidden_layers)
    writer.add_vision_head_count(getattr(tower, "num_heads", None) or tower.num_attention_heads)
    writer.add_vision_attention_layernorm_eps(getattr(tower, "layer_norm_eps", 1e-6))
    writer.add_vision_image_mean(processor.image_mean)
    writer.add_vision_image_std(processor.image_std)
    writer.add_vision_use_gelu(True)
    if config.model_type == "idefics3":
        writer.add_vision_image_size(tower.image_size)
        writer.add_vision_projector_scale_factor(config.scale_factor)
        writer.add_vision_preproc_image_size(processor.size["longest_edge"])
    elif config.model_type == "qwen3_vl":
        writer.add_vision_image_size(int(tower.num_position_embeddings**0.5) * tower.patch_size)
        writer.add_vision_spatial_merge_size(tower.spatial_merge_size)
        writer.add_vision_is_deepstack_layers([at in tower.deepstack_visual_indexes for at in range(tower.depth)])
    else:
        writer.add_vision_image_size(processor.scale_resolution)
        writer.add_vision_projector_scale_factor(4)
        writer.add_vision_wa_layer_indexes([config.insert_layer_id])


def _tower_name(name, tower):
    stem, _, ending = name.removeprefix("model.").rpartition(".")
    for pattern, target in TOWER_NAMES.items():
        if match := re.fullmatch(pattern, stem):
            return f"{match.expand(target)}.{ending}"
    stem = stem.replace("vision_tower.", "vision_model.")
    stem = re.sub(r"(?<=deepstack_merger_list\.)\d+", lambda at: str(tower.deepstack_visual_indexes[int(at[0])]), stem)
    names = _tower_names()
    return f"{names.get_name(f'model.{stem}') or names.get_name(stem)}.{ending}"


@cache
def _tower_names():
    return gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 64)


def _finish(writer, tensors, kind, edit=None):
    if edit:
        edit(tensors)
    for name, values in tensors.items():
        is_plain = values.ndim != 2 or values.shape[1] % 32 or "position_embd" in name
        stored = Type.F32 if is_plain else Type[kind]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path
