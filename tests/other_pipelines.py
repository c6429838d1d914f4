"""Tiny stock pipelines that have no adapter of their own, with random weights.

Each is as near as it can be to its released configuration in what the general adapter must learn:
the scheduler, the latents' statistics, the patches and the layout of the output.
"""

import diffusers as d
import tokenizers
import torch
import transformers as tf

from diffusion_kit.core.seeds import seeded
from diffusion_kit.testing import randomize, tiny_text_encoder, tiny_vae
from diffusion_kit.tiny_pipelines import tiny_pipeline

HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
LATENTS = {"in_channels": 4, "out_channels": 4}
BLOCKS = HEADS | LATENTS | {"num_layers": 3}
LIKE_FLUX = HEADS | {"in_channels": 16, "num_layers": 2, "num_single_layers": 2}
LIKE_FLUX |= {"joint_attention_dim": 16, "axes_dims_rope": (2, 2, 4)}
LIKE_WAN = BLOCKS | {"text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
LIKE_SANA = BLOCKS | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 8}
LIKE_SANA |= {"cross_attention_dim": 16, "caption_channels": 16, "sample_size": 32}
LLM = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
LLM |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
SMALL_TEXT = {"bos_token_id": 0, "eos_token_id": 0}


def flow(**options):
    return d.FlowMatchEulerDiscreteScheduler(**{"shift": 3.0} | options)


def dynamic():
    return flow(use_dynamic_shifting=True)


def multistep_flow(kind=d.DPMSolverMultistepScheduler):
    return kind(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)


def cog_ddim():
    return d.CogVideoXDDIMScheduler(
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
        clip_sample=False,
    )


def borrowed(name, *parts):
    """Some parts, or else all, of the tiny pipeline of one of our own families."""
    components = tiny_pipeline(name).components
    return {part: components[part] for part in parts or components}


def kl(**options):
    return tiny_vae(**options).module


def causal(kind=d.AutoencoderKLWan, channels=4, **options):
    return kind(
        base_dim=4,
        z_dim=channels,
        dim_mult=[1, 1, 1, 1],
        num_res_blocks=1,
        latents_mean=torch.randn(channels).tolist(),
        latents_std=(torch.rand(channels) + 0.5).tolist(),
        **options,
    )


def deep_compression():
    sizes = {"block_out_channels": [8] * 6, "layers_per_block": [1] * 6}
    sizes["qkv_multiscales"] = [()] * 6
    halves = {f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes}
    return d.AutoencoderDC(latent_channels=4, scaling_factor=0.41, **halves)


def t5(suffix=""):
    encoder = tiny_text_encoder()
    return {f"text_encoder{suffix}": encoder.module, f"tokenizer{suffix}": encoder.tokenizer}


def long_clip(suffix=""):
    options = {"max_position_embeddings": 248, "projection_dim": 8}
    return llm(tf.CLIPTextModelWithProjection, suffix, **options)


def words(length=32):
    known = "<pad> <unk> a red big fox cat snow".split()
    model = tokenizers.models.WordLevel({word: n for n, word in enumerate(known)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<unk> $A", special_tokens=[("<unk>", 1)]
    )
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>", model_max_length=length
    )
    # Long enough for the pipelines that drop the tokens of their own instruction.
    tokenizer.chat_template = "{{ '. ' * 120 }}{{ messages[-1].content }} ."
    return tokenizer


def llm(kind=tf.Qwen3Model, suffix="", **options):
    module = kind(kind.config_class(**LLM | SMALL_TEXT | options))
    return {f"text_encoder{suffix}": randomize(module), f"tokenizer{suffix}": words()}


def vision_llm(kind=tf.Qwen2_5_VLForConditionalGeneration, layers=3):
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2]}
    text = LLM | SMALL_TEXT | {"rope_parameters": rope, "num_hidden_layers": layers}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = kind.config_class(text_config=text, vision_config=vision | {"out_hidden_size": 16})
    return {"text_encoder": randomize(kind(config)), "tokenizer": words()}


def parts(transformer, vae, scheduler, text, **others):
    return {"transformer": transformer, "vae": vae, "scheduler": scheduler} | text | others


def sana(scheduler=None, **options):
    transformer = d.SanaTransformer2DModel(**LIKE_SANA, timestep_scale=0.001, **options)
    scheduler = scheduler or multistep_flow()
    return parts(transformer, deep_compression(), scheduler, llm(tf.Gemma2Model))


def sana_video():
    transformer = d.SanaVideoTransformer3DModel(**LIKE_SANA | {"sample_size": 30})
    return parts(transformer, causal(), multistep_flow(), llm(tf.Gemma2Model))


def pixart():
    transformer = d.PixArtTransformer2DModel(
        **BLOCKS | {"out_channels": 8}, cross_attention_dim=16, caption_channels=16, sample_size=32
    )
    return parts(transformer, kl(), d.DPMSolverMultistepScheduler(), t5())


def lumina():
    transformer = d.LuminaNextDiT2DModel(
        sample_size=16,
        hidden_size=16,
        num_layers=3,
        num_attention_heads=4,
        num_kv_heads=2,
        multiple_of=16,
        cross_attention_dim=16,
    )
    return parts(transformer, kl8(), flow(), llm(tf.GemmaModel))


def kl8(**options):
    return d.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[4] * 4,
        norm_num_groups=2,
        **options,
    )


def lumina2():
    transformer = d.Lumina2Transformer2DModel(
        in_channels=4,
        hidden_size=16,
        num_layers=2,
        num_refiner_layers=1,
        num_attention_heads=2,
        num_kv_heads=1,
        multiple_of=16,
        axes_dim_rope=(2, 2, 4),
        cap_feat_dim=16,
    )
    return parts(transformer, kl8(shift_factor=0.1), flow(), llm(tf.Gemma2Model))


def chroma():
    transformer = d.ChromaTransformer2DModel(
        **LIKE_FLUX, approximator_num_channels=16, approximator_hidden_dim=8, approximator_layers=1
    )
    return parts(transformer, kl(shift_factor=0.1), flow(), t5())


def hidream():
    transformer = d.HiDreamImageTransformer2DModel(
        **BLOCKS | {"num_layers": 1},
        patch_size=2,
        num_single_layers=1,
        caption_channels=[16, 16],
        text_emb_dim=16,
        axes_dims_rope=(4, 2, 2),
        max_resolution=(32, 32),
        llama_layers=(0, 1),
    )
    text = long_clip() | long_clip("_2") | t5("_3") | llm(tf.LlamaForCausalLM, "_4")
    text["tokenizer_4"].eos_token = "<pad>"
    return parts(transformer, kl(shift_factor=0.1), flow(), text)


def cogvideox(**options):
    transformer = d.CogVideoXTransformer3DModel(
        **BLOCKS | {"attention_head_dim": 16},
        time_embed_dim=8,
        text_embed_dim=16,
        sample_width=8,
        sample_height=8,
        use_rotary_positional_embeddings=True,
        **options,
    )
    vae = d.AutoencoderKLCogVideoX(
        block_out_channels=(4,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    return parts(transformer, vae, cog_ddim(), t5())


def mochi():
    transformer = d.MochiTransformer3DModel(
        **HEADS, num_layers=3, pooled_projection_dim=16, text_embed_dim=16, time_embed_dim=4
    )
    vae = d.AutoencoderKLMochi(
        encoder_block_out_channels=(32,) * 4,
        decoder_block_out_channels=(32,) * 4,
        layers_per_block=(1,) * 5,
    )
    return parts(transformer, vae, flow(shift=1.0, invert_sigmas=True), t5())


def aura_flow():
    transformer = d.AuraFlowTransformer2DModel(
        **HEADS,
        num_mmdit_layers=2,
        num_single_dit_layers=1,
        joint_attention_dim=16,
        caption_projection_dim=16,
    )
    return parts(transformer, kl(), flow(), t5())


def bria():
    return parts(d.BriaTransformer2DModel(**LIKE_FLUX), kl8(shift_factor=0.1), dynamic(), t5())


def bria_fibo():
    options = LIKE_FLUX | {"in_channels": 4, "joint_attention_dim": 32}
    transformer = d.BriaFiboTransformer2DModel(**options, text_encoder_dim=16)
    vae = causal(patch_size=2, in_channels=12, out_channels=12, scale_factor_spatial=16)
    return parts(transformer, vae, dynamic(), llm(tf.SmolLM3ForCausalLM, vocab_size=128001))


def cogview(kind, scheduler, text, **options):
    sizes = {"text_embed_dim": 16, "time_embed_dim": 8, "condition_dim": 2, "sample_size": 8}
    return parts(kind(**BLOCKS, **sizes, **options), kl(), scheduler, text)


def hunyuan_dit():
    transformer = d.HunyuanDiT2DModel(
        **HEADS,
        in_channels=4,
        patch_size=2,
        hidden_size=16,
        num_layers=4,
        cross_attention_dim=16,
        cross_attention_dim_t5=16,
        pooled_projection_dim=8,
    )
    scheduler = d.DDPMScheduler(prediction_type="v_prediction", clip_sample=False)
    unchecked = {"safety_checker": None, "feature_extractor": None}
    text = llm(tf.BertModel) | t5("_2")
    return parts(transformer, kl8(), scheduler, text, **unchecked, requires_safety_checker=False)


def hunyuan_image():
    transformer = d.HunyuanImageTransformer2DModel(
        **BLOCKS,
        num_single_layers=1,
        num_refiner_layers=1,
        guidance_embeds=True,
        text_embed_dim=16,
        text_embed_2_dim=16,
        rope_axes_dim=(4, 4),
    )
    vae = d.AutoencoderKLHunyuanImage(3, 3, 4, (32, 32, 32), 1, 4, 32, scaling_factor=0.75)
    return parts(transformer, vae, flow(), vision_llm() | t5("_2"))


def hunyuan_video15():
    transformer = d.HunyuanVideo15Transformer3DModel(
        **BLOCKS | {"in_channels": 9},
        num_refiner_layers=1,
        text_embed_dim=16,
        text_embed_2_dim=16,
        image_embed_dim=4,
        rope_axes_dim=(2, 2, 4),
        task_type="t2v",
    )
    vae = d.AutoencoderKLHunyuanVideo15(
        latent_channels=4,
        block_out_channels=(16, 16),
        layers_per_block=1,
        spatial_compression_ratio=2,
        temporal_compression_ratio=2,
    )
    text = vision_llm()
    text["text_encoder"] = text["text_encoder"].model.language_model
    return parts(transformer, vae, flow(), text | t5("_2"), guider=d.ClassifierFreeGuidance(6.0))


def ovis():
    transformer = d.OvisImageTransformer2DModel(**LIKE_FLUX, out_channels=16)
    return parts(transformer, kl(shift_factor=0.1), dynamic(), llm())


def longcat():
    vae = kl8(latent_channels=16, shift_factor=0.1)
    transformer = d.LongCatImageTransformer2DModel(**LIKE_FLUX | {"in_channels": 64})
    return parts(transformer, vae, dynamic(), vision_llm(), text_processor=None)


def prx():
    transformer = d.PRXTransformer2DModel(
        in_channels=4, context_in_dim=16, hidden_size=16, num_heads=2, depth=3, axes_dim=[4, 4]
    )
    return parts(transformer, kl(shift_factor=0.1), flow(), llm())


def krea2():
    transformer = d.Krea2Transformer2DModel(
        **HEADS,
        in_channels=16,
        num_layers=3,
        num_key_value_heads=1,
        intermediate_size=16,
        timestep_embed_dim=8,
        text_hidden_dim=16,
        num_text_layers=2,
        text_num_attention_heads=2,
        text_num_key_value_heads=1,
        text_intermediate_size=16,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(2, 2, 4),
    )
    vae = causal(d.AutoencoderKLQwenImage)
    text = vision_llm(tf.Qwen3VLModel)
    return parts(transformer, vae, dynamic(), text, text_encoder_select_layers=(1, 2))


def ernie():
    transformer = d.ErnieImageTransformer2DModel(
        hidden_size=16,
        num_attention_heads=2,
        num_layers=3,
        ffn_hidden_size=16,
        in_channels=16,
        out_channels=16,
        text_in_dim=16,
        rope_axes_dim=(2, 2, 4),
    )
    return parts(transformer, borrowed("flux2", "vae")["vae"], flow(), llm())


def skyreels():
    transformer = d.SkyReelsV2Transformer3DModel(**LIKE_WAN, rope_max_seq_len=32)
    return parts(transformer, causal(), multistep_flow(d.UniPCMultistepScheduler), t5())


def easy_animate():
    transformer = d.EasyAnimateTransformer3DModel(
        **BLOCKS | {"attention_head_dim": 16},
        patch_size=2,
        mmdit_layers=3,
        time_embed_dim=8,
        text_embed_dim=16,
    )
    vae = d.AutoencoderKLMagvit(
        latent_channels=4, block_out_channels=[4] * 4, layers_per_block=1, norm_num_groups=2
    )
    text = vision_llm()
    text["tokenizer"].chat_template = "{{ messages[-1].content[0].text }}"
    return parts(transformer, vae, flow(), text)


def allegro():
    transformer = d.AllegroTransformer3DModel(
        **BLOCKS | {"attention_head_dim": 12}, cross_attention_dim=24, caption_channels=16
    )
    vae = d.AutoencoderKLAllegro(block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2)
    vae.enable_tiling()  # its only way to run
    return parts(transformer, vae, d.EulerAncestralDiscreteScheduler(), t5())


def kandinsky5(vae):
    transformer = d.Kandinsky5Transformer3DModel(
        in_text_dim=16,
        in_text_dim2=8,
        time_dim=8,
        model_dim=16,
        ff_dim=16,
        num_text_blocks=1,
        num_visual_blocks=2,
        axes_dims=(2, 2, 4),
    )
    text = borrowed("hunyuan_video", "text_encoder_2", "tokenizer_2") | vision_llm()
    return parts(transformer, vae, flow(), text)


def motif():
    transformer = d.MotifVideoTransformer3DModel(
        **BLOCKS | {"in_channels": 9},
        num_single_layers=1,
        text_embed_dim=16,
        rope_axes_dim=(2, 2, 4),
    )
    return parts(transformer, causal(), dynamic(), t5(), guider=d.ClassifierFreeGuidance(6.0))


def any_flow():
    transformer = d.AnyFlowTransformer3DModel(**LIKE_WAN)
    return parts(transformer, causal(), d.FlowMapEulerDiscreteScheduler(), t5())


def helios():
    transformer = d.HeliosTransformer3DModel(**LIKE_WAN, rope_dim=(4, 2, 2))
    return parts(transformer, causal(), d.HeliosScheduler(stages=1, stage_range=[0, 1]), t5())


def animated(name):
    adapter = d.MotionAdapter(
        block_out_channels=(8, 16),
        motion_layers_per_block=1,
        motion_num_attention_heads=2,
        motion_norm_num_groups=2,
    )
    components = borrowed(name) | {"motion_adapter": adapter}
    components.pop("safety_checker", None)
    return components | {"scheduler": d.DDIMScheduler(clip_sample=False)}


def consistency():
    components = borrowed("sd") | {"requires_safety_checker": False}
    unet = d.UNet2DConditionModel.from_config(components["unet"].config, time_cond_proj_dim=8)
    return components | {"unet": unet, "scheduler": d.LCMScheduler()}


def nucleus():
    transformer = d.NucleusMoEImageTransformer2DModel(
        **BLOCKS | {"in_channels": 16, "num_layers": 4, "attention_head_dim": 32},
        joint_attention_dim=16,
        axes_dims_rope=(8, 12, 12),
        num_experts=2,
        moe_intermediate_dim=8,
        capacity_factors=2.0,
    )
    text = vision_llm(tf.Qwen3VLForConditionalGeneration, layers=8)
    text["processor"] = text.pop("tokenizer")  # a real processor needs torchvision
    return parts(transformer, causal(d.AutoencoderKLQwenImage), dynamic(), text)


# From the name of each class, less "Pipeline", to a function that gives its arguments.
BUILDERS = {
    "Allegro": allegro,
    "AnimateDiff": lambda: animated("sd"),
    "AnimateDiffSDXL": lambda: animated("sdxl"),
    "AnyFlow": any_flow,
    "AuraFlow": aura_flow,
    "Bria": bria,
    "BriaFibo": bria_fibo,
    "Chroma": chroma,
    "CogVideoX": cogvideox,
    "CogView3Plus": lambda: cogview(d.CogView3PlusTransformer2DModel, cog_ddim(), t5()),
    "CogView4": lambda: cogview(d.CogView4Transformer2DModel, dynamic(), llm(tf.GlmModel)),
    "EasyAnimate": easy_animate,
    "ErnieImage": ernie,
    "Helios": helios,
    "HiDreamImage": hidream,
    "HunyuanDiT": hunyuan_dit,
    "HunyuanImage": hunyuan_image,
    "HunyuanVideo15": hunyuan_video15,
    "Kandinsky5T2I": lambda: kandinsky5(kl8()),
    "Kandinsky5T2V": lambda: kandinsky5(borrowed("hunyuan_video", "vae")["vae"]),
    "Krea2": krea2,
    "LatentConsistencyModel": consistency,
    "LongCatImage": longcat,
    "LTXCondition": lambda: borrowed("ltx") | {"scheduler": flow(shift=1.0)},
    "Lumina": lumina,
    "Lumina2": lumina2,
    "Mochi": mochi,
    "MotifVideo": motif,
    "NucleusMoEImage": nucleus,
    "OvisImage": ovis,
    "PixArtAlpha": pixart,
    "PixArtSigma": pixart,
    "PRX": prx,
    "Sana": sana,
    "SanaSprint": lambda: sana(d.SCMScheduler(), guidance_embeds=True),
    "SanaVideo": sana_video,
    "SkyReelsV2": skyreels,
    "SkyReelsV2DiffusionForcing": skyreels,
}


def build(name):
    """The tiny pipeline of this name in `BUILDERS`, with the same weights on every call."""
    with seeded("pipeline"):
        pipeline = getattr(d, f"{name}Pipeline")(**BUILDERS[name]())
    for part, component in vars(pipeline).items():
        if isinstance(component, torch.nn.Module):
            component.eval()
            if part in ("transformer", "unet"):
                randomize(component)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
