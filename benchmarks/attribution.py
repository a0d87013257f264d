"""Faithfulness and time of `gradtap.attribute`.

    python benchmarks/attribution.py [images] [text] [time] [--pictures DIR]

It needs timm, torchvision, transformers, scikit-image, captum and zennit, and downloads two pretrained models. It takes
about ten minutes on one core.
"""

import argparse
import functools
import random
import statistics
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import gradtap

IMAGE_MODEL = "resnet18.a1_in1k"
TEXT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PHOTOGRAPHS = ["chelsea", "coffee", "astronaut", "rocket", "stereo_motorcycle"]
PATCH, STEPS = 16, 14
TIMED = [  # model, batch, method, rounds
    ("ResNet-18", 1, "guided", 41),
    ("ResNet-18", 8, "guided", 15),
    ("ResNet-18", 1, "gradcam", 41),
    ("ResNet-18", 8, "gradcam", 15),
    ("VGG-11", 1, "deeplift", 15),
    ("ResNet-18", 1, "lrp", 15),
    ("ResNet-18", 1, "lrp-epsilon-plus", 15),
    ("ResNet-18", 1, "lrp-gamma", 15),
]

# Written by a language model for this benchmark. They need no labels: the target is the predicted class.
SENTENCES = [
    "The plot is thin, but the two leads make every scene a pleasure.",
    "I checked my watch four times before the first hour was over.",
    "A warm, funny and surprisingly wise film about growing old.",
    "The dialogue is wooden and the ending makes no sense at all.",
    "It is not a bad film, just a forgettable one.",
    "Nobody will regret spending an evening with these characters.",
    "The director wastes a superb cast on a tired script.",
    "Beautifully shot and edited with real confidence.",
    "The jokes fall flat and the music never stops.",
    "What begins as a routine thriller becomes something moving.",
    "Three hours of noise with nothing to say.",
    "Her performance alone is worth the price of the ticket.",
    "The sequel has none of the charm of the original.",
    "A small story told with great patience and care.",
    "I wanted to like it, yet the second half is a mess.",
    "The best documentary that I have seen this year.",
    "The hotel room was dirty and the staff were rude.",
    "The soup arrived cold, and so did the waiter's apology.",
    "This little camera takes wonderful pictures in poor light.",
    "The battery died after a week and support never answered.",
    "A clever book that rewards a second reading.",
    "The last chapter ruins an otherwise decent novel.",
    "The band played for two hours and never lost the crowd.",
    "Far from boring, the lecture was the highlight of my week.",
]


def photographs():
    """The centre square of each, and a closer, mirrored crop."""
    from skimage import data

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    for name in PHOTOGRAPHS:
        pixels = getattr(data, name)()
        image = torch.tensor(pixels[0] if isinstance(pixels, tuple) else pixels).permute(2, 0, 1) / 255
        for share in (1, 0.8):
            side = int(share * min(image.shape[1:]))
            top, left = ((size - side) // 2 for size in image.shape[1:])
            crop = image[None, :, top : top + side, left : left + side]
            crop = (F.interpolate(crop, 224, mode="bilinear", antialias=True) - mean) / std
            yield crop if share == 1 else crop.flip(3)


@torch.no_grad()
def deletion_areas(relevance, probability):
    """The mean of the curve as parts are deleted: the most relevant first, and the least relevant first."""
    ranks = relevance.argsort(descending=True, stable=True).argsort()
    counts = torch.linspace(0, len(ranks), STEPS + 1).round()[:, None]
    return [torch.trapezoid(probability(order < counts)).item() / STEPS for order in (ranks, len(ranks) - 1 - ranks)]


def report(title, areas):
    print(f"\n{title}\n\n| Method | Most relevant first ↓ | Least relevant first ↑ |\n|---|---|---|")
    for method, rows in areas.items():
        columns = zip(*rows, strict=True)
        cells = [f"{statistics.mean(c):.3f} ± {statistics.stdev(c) / len(c) ** 0.5:.3f}" for c in columns]
        print(f"| {method} | {' | '.join(cells)} |")


def image_areas(model, x, methods):
    target = int(model(x).argmax())

    def probability(deleted):
        mask = F.interpolate(deleted.view(-1, 1, 224 // PATCH, 224 // PATCH).float(), scale_factor=PATCH)
        return model(x * (1 - mask)).softmax(1)[:, target]

    for method in methods:
        if method == "random":
            yield deletion_areas(torch.rand((224 // PATCH) ** 2), probability)
        else:
            values = gradtap.attribute(model, x, target, method=method).values
            # These two give sensitivities, whose sign says nothing about deletion.
            values = values.abs() if method in ("gradient", "guided") else values
            yield deletion_areas(F.avg_pool2d(values.sum(1), PATCH).flatten(), probability)


def images(pictures):
    import timm

    model = timm.create_model(IMAGE_MODEL, pretrained=True).eval()
    methods = ["random", "gradient", "guided", "gradcam", "deeplift", "lrp", "lrp-epsilon-plus", "lrp-gamma", "attnlrp"]
    xs = list(photographs())
    if pictures:
        shown = torch.cat(xs[:4:2])
        for method in methods[1:]:
            result = gradtap.attribute(model, shown, model(shown).argmax(1), method=method)
            result.save(pictures / f"{method}.png")
            print(result)
    rows = [list(image_areas(model, x, methods)) for x in xs]
    report(f"{IMAGE_MODEL}, {len(xs)} crops", dict(zip(methods, zip(*rows, strict=True), strict=True)))


def text_model():
    import transformers

    model = transformers.AutoModelForSequenceClassification.from_pretrained(TEXT_MODEL).eval()
    return model, transformers.AutoTokenizer.from_pretrained(TEXT_MODEL)


def text_areas(model, ids, mask_id, methods):
    target = int(model(ids).logits.argmax())

    def without(deleted):
        return torch.where(F.pad(deleted, (1, 1)), mask_id, ids)  # [CLS] and [SEP] stay

    def margin(out):
        return out.logits[:, target] - out.logits[:, 1 - target]

    for method in methods:
        if method == "random":
            values = torch.rand(ids.shape)
        else:
            baseline = without(torch.ones_like(ids[:, 1:-1], dtype=torch.bool)) if method == "deeplift" else None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*has no rule for")
                result = gradtap.attribute(model, ids, margin, method=method, baseline=baseline)
            values = result.values
        yield deletion_areas(values[0, 1:-1], lambda deleted: model(without(deleted)).logits.softmax(1)[:, target])


def text(pictures):
    model, tokenizer = text_model()
    if pictures:
        batch = tokenizer(SENTENCES[:8], return_tensors="pt", padding=True, return_token_type_ids=False)
        result = gradtap.attribute(model, batch, lambda out: out.logits[:, 1] - out.logits[:, 0], method="attnlrp")
        result.save(pictures / "attnlrp.html", tokens=tokenizer)
    methods = ["random", "gradient", "guided", "deeplift", "lrp", "lrp-gamma", "attnlrp"]
    batches = [tokenizer(sentence, return_tensors="pt")["input_ids"] for sentence in SENTENCES]
    rows = [list(text_areas(model, ids, tokenizer.mask_token_id, methods)) for ids in batches]
    report(f"{TEXT_MODEL}, {len(rows)} sentences", dict(zip(methods, zip(*rows, strict=True), strict=True)))


def ratios(jobs, rounds):
    """Each job's time over that of "plain": the quartiles over shuffled rounds, after one to warm up."""
    times, order = {name: [] for name in jobs}, random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(jobs), len(jobs)):
            start = time.process_time()
            jobs[name]()
            times[name].append(time.process_time() - start)
    plain = times.pop("plain")[1:]
    cells = {}
    for name, own in times.items():
        low, median, high = statistics.quantiles([a / b for a, b in zip(own[1:], plain, strict=True)])
        cells[name] = f"{median:.2f} ({low:.2f}–{high:.2f})"
    return statistics.median(plain), cells


def peer(method, model, x):
    """The library that has this method, and its call for the same result."""
    from captum import attr
    from zennit import attribution, composites, rules, torchvision, types

    def grad_cam():
        coarse = attr.LayerGradCam(model, model.layer4).attribute(x, 0, relu_attributions=True)
        return attr.LayerAttribution.interpolate(coarse, x.shape[2:], "bilinear")

    def lrp():
        with attribution.Gradient(model, composite) as attributor:
            return attributor(x, torch.eye(1, 1000))

    captum = {
        "guided": lambda: attr.GuidedBackprop(model).attribute(x, 0),
        "gradcam": grad_cam,
        "deeplift": lambda: attr.DeepLift(model).attribute(x, target=0),
    }
    if method in captum:
        return "Captum", captum[method]
    canonizers = [torchvision.ResNetCanonizer()]
    if method == "lrp-epsilon-plus":
        composite = composites.EpsilonPlus(canonizers=canonizers)
    else:
        layers = [(types.Linear, rules.Gamma() if method == "lrp-gamma" else rules.Epsilon())]
        composite = composites.LayerMapComposite(composites.layer_map_base() + layers, canonizers=canonizers)
    return "Zennit", lrp


def plain_gradient(model, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(model(leaf)[:, 0].sum(), leaf)


def timing(_):
    import torchvision

    models = {"ResNet-18": torchvision.models.resnet18().eval(), "VGG-11": torchvision.models.vgg11().eval()}
    for module in models["VGG-11"].modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False  # for Captum's DeepLIFT
    warnings.filterwarnings("ignore", module="captum")
    print("\n| Model | Batch | Method | Plain gradient | gradtap | Peer |\n|---|---|---|---|---|---|")
    for name, batch, method, rounds in TIMED:
        model, x = models[name], torch.randn(batch, 3, 224, 224)
        layer = "layer4" if method == "gradcam" else None  # as Captum is told
        library, theirs = peer(method, model, x)
        jobs = {
            "plain": functools.partial(plain_gradient, model, x),
            "ours": functools.partial(gradtap.attribute, model, x, 0, method=method, layer=layer),
            "theirs": theirs,
        }
        base, cells = ratios(jobs, rounds)
        print(f"| {name} | {batch} | {method} | {base * 1e3:.0f} ms | {cells['ours']} | {library} {cells['theirs']} |")


def main():
    parts = {"images": images, "text": text, "time": timing}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}; all by default")
    parser.add_argument("--pictures", type=Path, help="a directory to save pictures in")
    options = parser.parse_args()
    if not set(options.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    if options.pictures:
        options.pictures.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    for name in options.parts or parts:
        torch.manual_seed(0)
        parts[name](options.pictures)


if __name__ == "__main__":
    main()
