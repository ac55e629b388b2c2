"""Small byte-level and SentencePiece tokenizers, with the special tokens of real families."""

import sentencepiece
import tokenizers
import transformers

from tests.support.paths import edit_json

TEXT = ["the sea is salty", "a b c hello world", "why is the sky blue"] * 20
MARKS = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "<end_of_turn>"]


def write_small_tokenizer(folder, kind):
    if kind == "byte-level":
        core = tokenizers.ByteLevelBPETokenizer()
        core.train_from_iterator(TEXT, vocab_size=300, special_tokens=["<s>", "</s>", *MARKS], show_progress=False)
        core = tokenizers.Tokenizer.from_str(core.to_str())
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(
            folder
        )
    else:  # With tokenizer.model and no tokenizer.json, as older checkpoints have it.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT), model_prefix=folder / "tokenizer", vocab_size=310, model_type="bpe",
            byte_fallback=True, control_symbols=MARKS, minloglevel=2,
        )  # fmt: skip
        (folder / "tokenizer_config.json").write_text("{}")
        edit_json(
            folder / "tokenizer_config.json",
            tokenizer_class="LlamaTokenizer",
            add_bos_token=True,
            extra_special_tokens=MARKS,
        )
    return folder
