"""A key of a head's config is obeyed, known to be harmless, or refused by name. Formats share these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Keys:
    """What one section of a config may hold. Names are separated by spaces, and may have a *."""

    obeyed: str = ""
    harmless: str = ""
    harmless_at: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # The values that change nothing.

    def __or__(self, other: "Keys") -> "Keys":
        names = f"{self.obeyed} {other.obeyed}", f"{self.harmless} {other.harmless}"
        return Keys(*names, {**self.harmless_at, **other.harmless_at})

    def unknown_in(self, section: Mapping[str, Any]) -> list[str]:
        """A key whose value is null counts as absent."""
        known = f"{self.obeyed} {self.harmless}".split()
        return [
            key
            for key, value in section.items()
            if value not in (None, *self.harmless_at.get(key, ())) and not any(fnmatchcase(key, one) for one in known)
        ]


# What transformers writes in any config. Version 4 added its settings for generation.
_TRANSFORMERS = """
    _* auto_map base_model_*_plan dtype torch_dtype transformers_version transformers_weights name_or_path use_cache
    attn_implementation cache_implementation chunk_size_feed_forward has_no_defaults_at_init keys_to_ignore_at_inference
    id2label label2id num_labels problem_type finetuning_task task_specific_params tokenizer_class prefix pruned_heads
    is_decoder is_encoder_decoder add_cross_attention cross_attention_hidden_size tie_encoder_decoder torchscript
    use_bfloat16 output_attentions output_hidden_states output_scores return_dict return_dict_in_generate
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id forced_?os_token_id
    bad_words_ids *suppress_tokens do_sample temperature top_k top_p typical_p *_penalty early_stopping max_length
    min_length *no_repeat_ngram_size num_beams num_beam_groups num_return_sequences remove_invalid_values
"""
_TRAINING = """
    initializer_range pretraining_tp gradient_checkpointing *dropout *loss* embed_requires_grad ttt_length training_mode
    max_sequence_length target_model_type target_model_name_or_path modal_type unsloth_*
"""
# Left from the target's config. A head that really had such parts would have their tensors, and is refused for those.
_OF_THE_TARGET = """
    *expert* *moe_* decoder_sparse_step mlp_only_layers norm_topk_prob first_k_dense_replace n_group topk_group
    routed_scaling_factor output_router_logits linear_* full_attention_interval mamba_ssm_dtype attn_output_gate
    output_gate_type mtp_num_hidden_layers mtp_use_dedicated_embeddings num_nextn_predict_layers use_qk_norm
    image_token_id video_token_id vision_* use_mrope has_embed_tokens has_lm_head has_own_lm_head
    initial_context_length original_max_position_embeddings tie_word_embeddings draft_vocab_size
"""
BOOKKEEPING = Keys(
    "architectures model_type target_hidden_size quantization_config", f"{_TRANSFORMERS} {_TRAINING} {_OF_THE_TARGET}"
)

# A Llama or Qwen3 layer.
LAYER = BOOKKEEPING | Keys(
    obeyed="""
        vocab_size num_hidden_layers hidden_size intermediate_size hidden_act
        num_attention_heads num_key_value_heads head_dim rms_norm_eps attention_bias qkv_bias mlp_bias rope_theta
        rope_scaling rope_parameters partial_rotary_factor max_position_embeddings layer_types sliding_window
        use_sliding_window max_window_layers
    """,
    harmless_at={
        "position_embedding_type": ("rope",),
        "is_neox_style": (True,),
        "rope_is_neox_style": (True,),
        "logit_scale": (1,),
        "final_logit_softcapping": (0,),
        "add_swa_attention_sink_bias": (False,),
    },
)
