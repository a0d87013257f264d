import pytest
import torch
from helpers import only
from torch import nn
from training import Net, batch, fragile_line, rows_of, steps_of, train

import gradtap


def test_tensorboard(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    model = Net()
    with gradtap.watch(model, tmp_path / "run", every=2, log=gradtap.extras.tensorboard(tmp_path / "board")):
        train(model, 5)
    logged = events.EventAccumulator(str(tmp_path / "board")).Reload().Scalars("param_grad/last.weight")
    rows = rows_of(gradtap.load(tmp_path / "run"), "param_grad", name="last.weight")
    assert [event.step for event in logged] == [0, 2, 4]
    assert [event.value for event in logged] == pytest.approx([row["norm"] for row in rows])


def test_lightning_with_accumulation_clipping_and_a_resume(tmp_path):
    lightning = pytest.importorskip("lightning")
    norms = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch, index):
            return nn.functional.mse_loss(self.net(batch[0], gate=float(self.global_step != 7)), batch[1])

        def validation_step(self, batch, index):
            self.net(batch[0])

        def on_before_optimizer_step(self, optimizer):
            norms.append(nn.utils.get_total_norm([p.grad for p in self.parameters()]).item())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader([batch(step) for step in range(8)], batch_size=None)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for epochs, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
        callbacks = [gradtap.extras.LightningCallback(tmp_path / "run", every=3)]
        options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.01, "accelerator": "cpu", **quiet}
        trainer = lightning.Trainer(max_epochs=epochs, callbacks=callbacks, **options)
        trainer.fit(Task(), loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
    run = gradtap.load(tmp_path / "run")
    assert [row["norm"] for row in rows_of(run, "total_grad")] == pytest.approx(norms, nan_ok=True, rel=1e-5)
    assert [(row["step"], row["numel"]) for row in rows_of(run, "activation", name="net")] == [
        (0, 64),
        (3, 64),
        (6, 64),
    ]
    assert (only(run, "nonfinite").step, only(run, "nonfinite").line) == (7, fragile_line())


def test_the_transformers_trainer(tmp_path):
    pytest.importorskip("accelerate")
    import transformers as hf

    config = hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, bos_token_id=0, eos_token_id=0)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (40, 8))]
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_grad_norm": 0.01}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = hf.TrainingArguments(tmp_path, max_steps=5, logging_steps=1, **options, **quiet)
    callbacks = [gradtap.extras.TrainerCallback(tmp_path / "run", every=2)]
    trainer = hf.Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=data, callbacks=callbacks)
    trainer.train()
    run, history = gradtap.load(tmp_path / "run"), trainer.state.log_history[:5]
    assert [r["norm"] for r in rows_of(run, "total_grad")] == pytest.approx([h["grad_norm"] for h in history], rel=1e-4)
    assert [r["mean"] for r in rows_of(run, "loss")] == pytest.approx([h["loss"] for h in history], rel=1e-3)
    assert steps_of(run, "grad_output", name="transformer.h.0.attn") == [0, 2, 4]
    assert not run.findings
