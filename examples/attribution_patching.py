"""Which attention heads make a frozen language model prefer one answer? Attribution patching.

Activation patching runs a corrupted prompt with one head's output taken from the clean one: a forward for each head.
To first order that effect is (clean - corrupted output) times the gradient, so one trace estimates it for all heads.

It builds a small GPT-2. For a pretrained one: python attribution_patching.py distilbert/distilgpt2
"""

import sys

import torch
import transformers

import gradtap

torch.manual_seed(0)
if len(sys.argv) > 1:
    model = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1])
    encode = transformers.AutoTokenizer.from_pretrained(sys.argv[1]).encode
    prompt = "When Mary and John went to the store, {} gave a drink to"
    clean, corrupted = torch.tensor([encode(prompt.format("John"))]), torch.tensor([encode(prompt.format("Mary"))])
    right, wrong = encode(" Mary John")
else:
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 32, "vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    clean, corrupted, right, wrong = torch.tensor([[7, 8, 3, 8, 4]]), torch.tensor([[7, 8, 3, 7, 4]]), 7, 8
model.eval().requires_grad_(False)
heads = model.config.n_head


def preference(ids):
    logits = model(ids).logits[0, -1]
    return logits[right] - logits[wrong]


# The input of each attention's last projection is its heads' outputs, side by side.
with gradtap.trace(model, "**.attn.c_proj", keep="all") as on_clean:
    preference(clean)
with gradtap.trace(model, "**.attn.c_proj", keep="all", force_grad=True) as t:
    preference(corrupted).backward()
products = torch.stack([(on_clean[call.address].input - call.input) * call.grad_input for call in t])
estimated = products.unflatten(-1, (heads, -1)).sum((1, 2, 4))  # by layer and head


def patched(call, head):
    """The real effect, at the price of a forward."""
    values = call.input.clone()
    values.unflatten(-1, (heads, -1))[:, :, head] = on_clean[call.address].input.unflatten(-1, (heads, -1))[:, :, head]
    with call.module.register_forward_pre_hook(lambda module, args: values):
        return preference(corrupted)


real = torch.tensor([[patched(call, head) for head in range(heads)] for call in t]) - preference(corrupted)
print("layer head estimated      real")
for index in estimated.abs().flatten().topk(5).indices.tolist():
    layer, head = divmod(index, heads)
    print(f"{layer:5} {head:4} {estimated[layer, head]:9.4f} {real[layer, head]:9.4f}")
correlation = torch.corrcoef(torch.stack([estimated.flatten(), real.flatten()]))[0, 1]
print(f"correlation over {real.numel()} heads: {correlation:.3f}")

assert correlation > 0.9
assert (estimated - real).norm() < 0.5 * real.norm()
assert not any(parameter.requires_grad or parameter.grad is not None for parameter in model.parameters())
