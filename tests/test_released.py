"""Tiny pipelines, stored with the classes and files that the released repositories have."""

import io
import json
import shutil
import string

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import diffusion_kit as dk
from diffusion_kit.tiny_pipelines import tiny_clips, tiny_pipeline

CAPTION = "a cat in the snow"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def state_tokenizer(folder, stated):
    edit_json(folder / "model_index.json", tokenizer=["transformers", stated])
    key = "processor_class" if stated.endswith("Processor") else "tokenizer_class"
    edit_json(folder / "tokenizer/tokenizer_config.json", **{key: stated})


def assert_trains_and_reopens(folder):
    model = dk.load(folder, lora={"rank": 1})
    first, second = (model.condition([text], [None]) for text in (CAPTION, "a fox in the snow"))
    assert not all(map(torch.equal, first.values(), second.values()))
    clips = tiny_clips(1, size=16, frames=model.frames and 1)
    run = dk.fit(model, clips, steps=1, out=folder / "run", cpu=True, progress=False)
    assert dk.load(run.out).text_encoder.identity == model.text_encoder.identity
    return model


@pytest.mark.parametrize(
    ("family", "stated"),
    [
        ("hunyuan_video", "LlamaTokenizerFast"),
        ("flux2", "PixtralProcessor"),
        ("qwen_image", "Qwen2Tokenizer"),
        ("z_image", "Qwen2Tokenizer"),
    ],
)
def test_a_byte_level_vocabulary_gives_the_tokens_that_its_file_does(family, stated, tmp_path):
    pipeline, rules = tiny_pipeline(family), tokenizers.ByteLevelBPETokenizer()
    texts = [CAPTION, "a fox", SYSTEM_MESSAGE, DEFAULT_PROMPT_TEMPLATE["template"]]
    rules.train_from_iterator(
        texts, 400, min_frequency=1, special_tokens=["<|endoftext|>"], show_progress=False
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=rules._tokenizer, pad_token="<|endoftext|>"
    )
    tokenizer.chat_template = pipeline.tokenizer.chat_template
    pipeline.text_encoder.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    pipeline.register_modules(tokenizer=tokenizer)
    pipeline.save_pretrained(tmp_path)
    state_tokenizer(tmp_path, stated)

    model = assert_trains_and_reopens(tmp_path)
    assert model.pipeline.tokenizer(CAPTION).input_ids == rules.encode(CAPTION).ids


def test_ltx_has_only_a_sentencepiece_model(tmp_path):
    pipeline, file = tiny_pipeline("ltx"), io.BytesIO()
    specials = dict(pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2)
    texts = iter([CAPTION, string.ascii_lowercase] * 9)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=texts, model_writer=file, vocab_size=32, **specials
    )
    pipeline.save_pretrained(tmp_path)
    shutil.rmtree(tmp_path / "tokenizer")
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/spiece.model").write_bytes(file.getvalue())
    (tmp_path / "tokenizer/tokenizer_config.json").write_text('{"extra_ids": 0}')
    state_tokenizer(tmp_path, "T5Tokenizer")

    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode(
        CAPTION, add_eos=True
    )
    assert assert_trains_and_reopens(tmp_path).pipeline.tokenizer(CAPTION).input_ids == expected


def test_wan_gets_the_embeddings_of_its_umt5(tmp_path):
    """The released file has them once, as `shared`, though its config says they are not tied."""
    pipeline = tiny_pipeline("wan")
    sizes = dict(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    encoder = transformers.UMT5EncoderModel(
        transformers.UMT5Config(vocab_size=len(pipeline.tokenizer), **sizes)
    )
    pipeline.register_modules(text_encoder=encoder)
    pipeline.save_pretrained(tmp_path)
    state_tokenizer(tmp_path, "T5TokenizerFast")
    edit_json(tmp_path / "text_encoder/config.json", tie_word_embeddings=False)
    weights = {
        key: value.clone()
        for key, value in encoder.state_dict().items()
        if "embed_tokens" not in key
    }
    save_file(weights, tmp_path / "text_encoder/model.safetensors", {"format": "pt"})

    loaded = assert_trains_and_reopens(tmp_path).pipeline.text_encoder
    assert_close(loaded.encoder.embed_tokens.weight, weights["shared.weight"])


def test_latte_may_hold_its_stale_key_and_no_other(tmp_path):
    tiny_pipeline("latte").save_pretrained(tmp_path)
    file = tmp_path / "transformer/diffusion_pytorch_model.safetensors"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file(weights | {"caption_projection.y_embedding": torch.ones(120, 16)}, file)
    assert_close(dk.load(tmp_path).denoiser.state_dict(), weights)
    save_file(weights | {"caption_projection.other": torch.ones(1)}, file)
    with pytest.raises(dk.UserError, match="do not match its config"):
        dk.load(tmp_path)
