"""The zoo's architectures: each is built by its library's own constructor, with random weights, and has a loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import timm
import torch
import torch.nn.functional as F
import torchvision.models as tv
import transformers as hf
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

CLASSES = 5
WORDS = 64


@dataclass(frozen=True)
class Animal:
    library: str
    task: str
    build: Callable[[], nn.Module]
    loss: Callable[[nn.Module], Tensor]
    checkpointing: str = ""  # "reentrant" or "non-reentrant"
    precision: str = ""  # "autocast" to bfloat16, or "bfloat16" weights


ZOO: dict[str, Animal] = {}


def classes(*shape):
    return torch.randint(CLASSES, shape)


# torchvision and timm


def classify(*shape):
    def loss(model):
        output, labels = model(torch.randn(4, 3, *shape)), classes(4)
        return sum(F.cross_entropy(logits, labels) for logits in (output if isinstance(output, tuple) else [output]))

    return loss


def segment(model):
    outputs, labels = model(torch.randn(4, 3, 48, 48)), classes(4, 48, 48)
    return sum(F.cross_entropy(logits, labels) for logits in outputs.values())


def detect(model):
    boxes = torch.tensor([[4.0, 6, 40, 50], [20, 10, 60, 44]])
    masks, keypoints = (torch.rand(2, 64, 64) > 0.5).byte(), torch.tensor([30.0, 30, 1]).repeat(2, 3, 1)
    target = {"boxes": boxes, "labels": torch.tensor([1, 2]), "masks": masks, "keypoints": keypoints}
    return sum(model(list(torch.rand(2, 3, 64, 64)), [target, target]).values())


def flow(model):
    flows = model(torch.randn(1, 3, 128, 128), torch.randn(1, 3, 128, 128), num_flow_updates=2)
    return sum(F.l1_loss(estimate, torch.ones_like(estimate)) for estimate in flows)


def detector(kind, **options):
    def build():
        backbone = resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
        )
        return kind(backbone, num_classes=CLASSES, min_size=64, max_size=64, **options)

    return build


def torchvision(name, task, loss, build=None, **options):
    ZOO[name] = Animal("torchvision", task, build or partial(tv.get_model, name, **options), loss)


for name in """resnet18 densenet121 squeezenet1_1 mobilenet_v2 mobilenet_v3_small shufflenet_v2_x0_5 mnasnet0_5
    efficientnet_b0 regnet_y_400mf""".split():  # noqa: SIM905
    torchvision(name, "image", classify(64, 64), num_classes=CLASSES)
torchvision("googlenet", "image", classify(64, 64), num_classes=CLASSES, init_weights=True)
torchvision(
    "vision_transformer",
    "image",
    classify(32, 32),
    partial(tv.VisionTransformer, 32, 8, 2, 2, 32, 64, num_classes=CLASSES),
)
torchvision(
    "swin_transformer",
    "image",
    classify(32, 32),
    partial(tv.SwinTransformer, [4, 4], 16, [2, 2], [2, 4], [4, 4], num_classes=CLASSES),
)
torchvision("mc3_18", "video", classify(4, 32, 32), num_classes=CLASSES)
torchvision("raft_small", "optical flow", flow)
for name in ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large"):
    torchvision(name, "segmentation", segment, num_classes=CLASSES, weights_backbone=None)

_REGIONS = {"rpn_post_nms_top_n_train": 16, "box_batch_size_per_image": 8}
_ANCHORS = tv.detection.anchor_utils.AnchorGenerator([[8], [16], [32], [64], [128]], [[1.0]] * 5)
torchvision("faster_rcnn", "detection", detect, detector(tv.detection.FasterRCNN, **_REGIONS))
torchvision("mask_rcnn", "detection", detect, detector(tv.detection.MaskRCNN, **_REGIONS))
torchvision("retinanet", "detection", detect, detector(tv.detection.RetinaNet))
torchvision("fcos", "detection", detect, detector(tv.detection.FCOS, anchor_generator=_ANCHORS))


def from_timm(name, size=64, **options):
    build = partial(timm.create_model, name, num_classes=CLASSES, **options)
    ZOO[name] = Animal("timm", "image", build, classify(size, size))


for (
    name
) in """dla34 convnext_atto convnextv2_atto ghostnet_050 hrnet_w18_small resnest14d mobilevit_xxs edgenext_xx_small
    repvgg_a0 mobilenetv4_conv_small_050 test_nfnet test_mambaout test_efficientnet_evos""".split():  # noqa: SIM905
    from_timm(name)
from_timm("poolformer_s12")
from_timm("test_maxvit", img_size=64)
from_timm("xcit_nano_12_p16_224", depth=2, img_size=64)
from_timm("cait_xxs24_224", depth=2, img_size=64)
from_timm("eva02_tiny_patch14_224", 56, depth=2, img_size=56, drop_path_rate=0.1)
from_timm("gmlp_ti16_224", img_size=64)


# transformers

_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
_TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER = {**_SMALL, **_TOKENS}
_DECODER = {**_ENCODER, "num_key_value_heads": 1, "use_cache": False}
_HALVES = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
_PAIR = {"d_model": 32, **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in _HALVES.items()}}
_SEQ2SEQ = {**_PAIR, **_TOKENS, "decoder_start_token_id": 1, "use_cache": False}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_T5 |= {"vocab_size": WORDS, "use_cache": False}
_STATE = {**_TOKENS, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False}
_ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True}
_PATCHES = {**_SMALL, "image_size": 32, "patch_size": 8}
_WAVES = {**_ENCODER, "conv_dim": [16] * 3, "conv_stride": [4] * 3, "conv_kernel": [8] * 3, "mask_time_length": 2}
_WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}


def words(length=8):
    return torch.randint(3, WORDS, (2, length))


def text():
    ids = words()
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.tensor([[1] * 8, [1] * 5 + [0] * 3])}


def pictures(size=32):
    return {"pixel_values": torch.randn(2, 3, size, size), "labels": classes(2)}


def pixel_labels():
    return {**pictures(64), "labels": classes(2, 64, 64)}


def objects():
    boxes = torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.6, 0.5, 0.3, 0.4]])
    return {**pictures(64), "labels": [{"class_labels": classes(2), "boxes": boxes} for _ in range(2)]}


def instances():
    masks = list((torch.rand(2, 2, 64, 64) > 0.5).float())
    return {"pixel_values": torch.randn(2, 3, 64, 64), "mask_labels": masks, "class_labels": list(classes(2, 2))}


def waves():
    return {"input_values": torch.randn(2, 1600), "labels": words(4)}


def spectrograms():
    return {"input_features": torch.randn(2, 16, 32), "labels": words()}


def captions():
    return {"input_ids": words(), "pixel_values": torch.randn(2, 3, 32, 32), "return_loss": True}


def backbone(*stages):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1] * 4, "layer_type": "basic"}
    return hf.ResNetConfig(**sizes, out_indices=list(stages))


def transformers(name, task, architecture, batch, **options):
    def build():
        kind = getattr(hf, architecture)
        return kind(kind.config_class(**options))

    ZOO[name] = Animal("transformers", task, build, lambda model: model(**batch()).loss)


transformers("bert", "text", "BertForMaskedLM", text, **_ENCODER)
transformers("albert", "text", "AlbertForMaskedLM", text, **_ENCODER, embedding_size=16)
transformers(
    "deberta_v2", "text", "DebertaV2ForMaskedLM", text, **_ENCODER, relative_attention=True, pos_att_type=["p2c", "c2p"]
)
transformers("modernbert", "text", "ModernBertForMaskedLM", text, **_ENCODER, cls_token_id=1, sep_token_id=2)
transformers("longformer", "text", "LongformerForMaskedLM", text, **_ENCODER, attention_window=4)
transformers("gpt2", "text", "GPT2LMHeadModel", text, **_TOKENS, n_embd=32, n_layer=2, n_head=2, use_cache=False)
transformers("bloom", "text", "BloomForCausalLM", text, **_TOKENS, hidden_size=32, n_layer=2, n_head=2)
transformers("gpt_neox", "text", "GPTNeoXForCausalLM", text, **_ENCODER)
transformers("llama", "text", "LlamaForCausalLM", text, **_DECODER)
transformers("gemma2", "text", "Gemma2ForCausalLM", text, **_DECODER, head_dim=16, attn_implementation="eager")
transformers("t5", "encoder-decoder", "T5ForConditionalGeneration", text, **_T5)
transformers("bart", "encoder-decoder", "BartForConditionalGeneration", text, **_SEQ2SEQ)
transformers("pegasus", "encoder-decoder", "PegasusForConditionalGeneration", text, **_SEQ2SEQ)
transformers("mixtral", "mixture of experts", "MixtralForCausalLM", text, **_DECODER, **_ROUTED, num_local_experts=4)
transformers(
    "qwen2_moe",
    "mixture of experts",
    "Qwen2MoeForCausalLM",
    text,
    **_DECODER,
    **_ROUTED,
    num_experts=4,
    moe_intermediate_size=16,
    shared_expert_intermediate_size=16,
)
transformers(
    "switch_transformers",
    "mixture of experts",
    "SwitchTransformersForConditionalGeneration",
    text,
    **_T5,
    num_decoder_layers=2,
    num_sparse_encoder_layers=1,
    num_sparse_decoder_layers=1,
    num_experts=4,
)
transformers("mamba", "state space", "MambaForCausalLM", text, **_STATE)
transformers(
    "mamba2", "state space", "Mamba2ForCausalLM", text, **_STATE, num_heads=4, head_dim=16, n_groups=1, chunk_size=4
)
transformers(
    "jamba",
    "state space",
    "JambaForCausalLM",
    text,
    **_DECODER,
    num_experts=4,
    attn_layer_period=2,
    attn_layer_offset=1,
    use_mamba_kernels=False,
)
transformers("rwkv", "recurrent", "RwkvForCausalLM", text, **_STATE)
transformers("wav2vec2", "speech", "Wav2Vec2ForCTC", waves, **_WAVES)
transformers("wavlm", "speech", "WavLMForCTC", waves, **_WAVES)
transformers("wav2vec2_conformer", "speech", "Wav2Vec2ConformerForCTC", waves, **_WAVES, max_source_positions=64)
transformers(
    "whisper",
    "speech",
    "WhisperForConditionalGeneration",
    spectrograms,
    **_SEQ2SEQ,
    num_mel_bins=16,
    max_source_positions=16,
)
transformers("vit", "image", "ViTForImageClassification", pictures, **_PATCHES, num_labels=CLASSES)
transformers(
    "vit_mae",
    "image",
    "ViTMAEForPreTraining",
    lambda: {"pixel_values": torch.randn(2, 3, 32, 32)},
    **_PATCHES,
    **{f"decoder_{key}": n for key, n in _SMALL.items()},
)
transformers(
    "clip", "image and text", "CLIPModel", captions, text_config=_ENCODER, vision_config=_PATCHES, projection_dim=16
)
transformers(
    "segformer", "segmentation", "SegformerForSemanticSegmentation", pixel_labels, num_labels=CLASSES, depths=[1] * 4
)
transformers(
    "mask2former",
    "segmentation",
    "Mask2FormerForUniversalSegmentation",
    instances,
    backbone_config=backbone(1, 2, 3, 4),
    **dict.fromkeys(
        ["feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward", "encoder_feedforward_dim"], 64
    ),
    encoder_layers=1,
    decoder_layers=3,
    num_queries=6,
    train_num_points=64,
    num_labels=CLASSES,
)
transformers(
    "detr",
    "detection",
    "DetrForObjectDetection",
    objects,
    **_PAIR,
    backbone_config=backbone(4),
    num_queries=6,
    num_labels=CLASSES,
)
transformers(
    "yolos",
    "detection",
    "YolosForObjectDetection",
    objects,
    **_SMALL,
    image_size=[64, 64],
    num_detection_tokens=6,
    num_labels=CLASSES,
)


# The same architectures, trained in other ways

for name, checkpointing, precision in [
    ("llama", "reentrant", ""),
    ("t5", "reentrant", ""),
    ("mamba", "reentrant", ""),
    ("convnext_atto", "reentrant", ""),
    ("bert", "non-reentrant", ""),
    ("mixtral", "non-reentrant", ""),
    ("whisper", "non-reentrant", ""),
    ("eva02_tiny_patch14_224", "non-reentrant", ""),
    ("resnet18", "", "autocast"),
    ("vit", "", "autocast"),
    ("albert", "", "autocast"),
    ("gpt2", "reentrant", "autocast"),
    ("llama", "non-reentrant", "autocast"),
    ("llama", "", "bfloat16"),
    ("t5", "", "bfloat16"),
]:
    ZOO["+".join(filter(None, (name, checkpointing, precision)))] = replace(
        ZOO[name], checkpointing=checkpointing, precision=precision
    )


def enable_checkpointing(model, *, reentrant):
    if isinstance(model, hf.PreTrainedModel):
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    else:
        timm.layers.set_reentrant_ckpt(reentrant)
        model.set_grad_checkpointing()
