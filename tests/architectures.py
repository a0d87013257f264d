"""Small stock models from transformers, built from a config, each with a training step."""

import torch
import transformers as hf

hf.logging.set_verbosity_error()
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def images(size):
    return lambda: {"pixel_values": torch.randn(2, 3, size, size), "labels": torch.tensor([0, 1])}


def tokens():
    ids = torch.randint(3, 50, (2, 6))
    return {"input_ids": ids, "labels": ids, "attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2])}


def gpt2(layers=2, **options):
    config = hf.GPT2Config(n_layer=layers, n_embd=16, n_head=2, vocab_size=50, use_cache=False, **options)
    return hf.GPT2LMHeadModel(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 1], layer_type="basic")
    return hf.ResNetForImageClassification(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    return hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0, use_cache=False))


MODELS = {
    "resnet": (resnet, images(32)),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=8)), images(16)),
    "gpt2": (gpt2, tokens),
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, vocab_size=50, use_cache=False)), tokens),
    "t5": (t5, tokens),
}


def training_step(batch):
    def step(model):
        loss = model(**batch()).loss
        loss.backward()
        return loss

    return step
