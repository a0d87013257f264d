"""How many planted faults are blamed on their exact line, beside anomaly mode; and false alarms on healthy models."""

import copy
import inspect
import random
import re
import sys
import warnings
from pathlib import Path

import planted
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import gradtap

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from architectures import MODELS, SMALL, gpt2, images, tokens, training_step

PLACEMENTS = 3  # for each fault
# Modules on the trunk, so that a cut after one leaves what is before it no other path.
TRUNKS = {
    "gpt2": r"transformer\.h\.\d+",
    "llama": r"model\.layers\.\d+",
    "vit": r"vit\.(encoder\.)?layers?\.\d+",
    "resnet": r"resnet\.encoder\.stages\.\d+\.layers\.\d+",
    "t5": r"(en|de)coder\.final_layer_norm",
}


def expected_line(function):
    source = Path(planted.__file__).read_text().splitlines()
    lines, first = inspect.getsourcelines(function)
    own = [first + i for i, line in enumerate(lines) if line.rstrip().endswith("# fault")]
    return own[0] if own else 1 + next(i for i, line in enumerate(source) if line.endswith(f"of {function.__name__}"))


def attempt(model, step):
    """The text of the error, if the step raises one."""
    torch.manual_seed(0)
    try:
        step(model)
    except RuntimeError as error:
        return str(error)
    return ""


def anomaly_line(model, step):
    with warnings.catch_warnings(record=True) as caught, torch.autograd.detect_anomaly():
        warnings.simplefilter("always")
        attempt(model, step)
    reports = [str(warning.message) for warning in caught if "Error detected in" in str(warning.message)]
    frames = re.findall(r'File "(.*)", line (\d+)', reports[0]) if reports else []
    outside = [(file, int(line)) for file, line in frames if not file.startswith(torch.__path__[0] + "/")]
    return outside[-1] if outside else None


def plant():
    choose = random.Random(0)
    hits = {}
    for kind, function in planted.FAULTS:
        for _ in range(PLACEMENTS):
            name = choose.choice(sorted(TRUNKS))
            build, batch = MODELS[name]
            torch.manual_seed(0)
            model, step = build().train(), training_step(batch)
            where = choose.choice([path for path, _ in model.named_modules() if re.fullmatch(TRUNKS[name], path)])
            model.get_submodule(where).register_forward_hook(lambda module, args, output, f=function: f(output))
            place = (planted.__file__, expected_line(function))
            theirs = anomaly_line(copy.deepcopy(model), step) == place
            with gradtap.trace(model, keep="stats", verify=True) as t:
                attempt(model, step)
            found = [finding for finding in t.findings if finding.severity != "note"]
            ours = [(finding.kind, finding.file, finding.line) for finding in found] == [(kind, *place)]
            hits.setdefault(kind, []).append((ours, theirs))
            if not ours:
                print(f"missed: {function.__name__} after {where} of {name}: {found}")
    hits["all"] = [hit for found in hits.values() for hit in found]
    print(f"\n{len(planted.FAULTS)} faults, each planted {PLACEMENTS} times\n")
    print(f"{'kind':16}{'planted':>8}{'gradtap':>9}{'anomaly mode':>14}")
    for kind, found in hits.items():
        print(f"{kind:16}{len(found):8}{sum(ours for ours, _ in found):9}{sum(theirs for _, theirs in found):14}")
    return sum(ours for ours, _ in hits["all"]) / len(hits["all"])


def labelled_text():
    return {**tokens(), "labels": torch.tensor([0, 1])}


def pretrained(loader, name, batch):
    return lambda: (loader.from_pretrained(name), training_step(batch))


def new(build, batch):
    return lambda: (build(), training_step(batch))


def plain(build, *shape):
    return lambda: (build(), lambda model: model(torch.randn(shape)).square().mean().backward())


def layers(outputs):
    return nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, outputs))


def gan():
    def step(model):
        optimizers = {name: torch.optim.Adam(part.parameters()) for name, part in model.items()}
        fake = model["G"](torch.randn(16, 8))
        (F.softplus(-model["D"](torch.randn(16, 8))) + F.softplus(model["D"](fake.detach()))).mean().backward()
        optimizers["D"].step()
        F.softplus(-model["D"](fake)).mean().backward()
        optimizers["G"].step()

    return nn.ModuleDict({"G": layers(8), "D": layers(1)}), step


def gradient_penalty():
    def step(critic):
        x = torch.randn(16, 8, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (critic(torch.randn(16, 8)).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()

    return layers(1), step


def quantised():
    def step(model):
        x = torch.randn(16, 8)
        z = model["encoder"](x)
        code = model["codes"](torch.cdist(z, model["codes"].weight).argmin(1))
        rebuilt = model["decoder"](z + (code - z).detach())
        (F.mse_loss(rebuilt, x) + F.mse_loss(code, z.detach()) + F.mse_loss(z, code.detach()) / 4).backward()

    return nn.ModuleDict({"encoder": layers(8), "codes": nn.Embedding(16, 8), "decoder": layers(8)}), step


def distillation():
    def step(model):
        x = torch.randn(16, 8)
        with torch.no_grad():
            goal = model["teacher"].eval()(x).softmax(-1)
        F.kl_div(model["student"](x).log_softmax(-1), goal, reduction="batchmean").backward()

    return nn.ModuleDict({"teacher": layers(4), "student": nn.Linear(8, 4)}), step


def half_precision():
    def step(model):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.AdamW(model.parameters())
        with torch.autocast("cpu", torch.float16):
            loss = model(**tokens()).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return gpt2(4), step


def frozen_backbone():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    model.resnet.requires_grad_(False)
    return model, training_step(images(64))


def masked_attention():
    def step(model):
        padding = torch.tensor([[False] * 6, [False] * 4 + [True] * 2])
        x, causal = torch.randn(2, 6, 16), torch.ones(6, 6, dtype=torch.bool).triu(1)
        (model(x, x, tgt_mask=causal, src_key_padding_mask=padding) * torch.randn(2, 6, 16)).mean().backward()

    return nn.Transformer(16, 2, 2, 2, 32, batch_first=True), step


def idle_pooler():
    def step(model):
        hidden = model(tokens()["input_ids"]).last_hidden_state
        (hidden * torch.randn_like(hidden)).mean().backward()

    return hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2"), step


def recurrent():
    return nn.LSTM(8, 16, 2), lambda model: model(torch.randn(50, 4, 8))[0][-1].square().mean().backward()


def checkpointed():
    model = gpt2(12)
    model.activation_checkpointing_enable({"use_reentrant": True})
    return model, training_step(tokens)


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(1000, (1, 6))}


def experts():
    config = hf.MixtralConfig(**SMALL, num_key_value_heads=2, vocab_size=50, output_router_logits=True)
    return hf.MixtralForCausalLM(config)


HEALTHY = {
    **{f"new {name}": new(*parts) for name, parts in MODELS.items()},
    "new ResNet-50": new(lambda: hf.ResNetForImageClassification(hf.ResNetConfig()), images(64)),
    "new ConvNeXt": new(lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig()), images(64)),
    "new GPT-2 with eager attention": new(lambda: gpt2(6, attn_implementation="eager"), tokens),
    "new Mamba": new(
        lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=2)), tokens
    ),
    "mixture of experts": new(experts, tokens),
    "masked attention": masked_attention,
    "GAN step": gan,
    "gradient penalty": gradient_penalty,
    "vector quantisation": quantised,
    "distillation": distillation,
    "float16 with a scaler": half_precision,
    "frozen backbone": frozen_backbone,
    "idle pooler": idle_pooler,
    "LSTM": recurrent,
    "checkpointed GPT-2": checkpointed,
    "ReLU network": plain(
        lambda: nn.Sequential(*(m for _ in range(5) for m in (nn.Linear(64, 64), nn.ReLU()))), 32, 64
    ),
    "distilgpt2": pretrained(hf.AutoModelForCausalLM, "distilbert/distilgpt2", tokens),
    "t5-small": pretrained(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", tokens),
    "distilbert": pretrained(
        hf.AutoModelForSequenceClassification, "distilbert/distilbert-base-uncased", labelled_text
    ),
    "resnet-50": pretrained(hf.AutoModelForImageClassification, "microsoft/resnet-50", images(64)),
    "whisper-tiny": pretrained(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", speech),
}


def false_alarms():
    alarms = 0
    for name, make in HEALTHY.items():
        torch.manual_seed(0)
        model, step = make()
        with gradtap.trace(model.train(), keep="stats", verify=True) as t:
            step(model)
        for finding in t.findings:
            if finding.severity != "note":
                alarms += 1
                print(f"false alarm on {name}: {finding}")
    print(f"\n{alarms} errors or warnings on {len(HEALTHY)} healthy models")
    return alarms


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    hf.logging.disable_progress_bar()
    share, alarms = plant(), false_alarms()
    if share < 0.95 or alarms:
        sys.exit(f"Below the bar of 95 % on the exact line and no false alarm: {share:.1%}, and {alarms}.")
